"""A repository on the Hugging Face hub, read by byte range so that no shard touches the disk."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, httpx

from mlx_hyds.checkpoint.files import Files, LocalFiles, read_file_into
from mlx_hyds.errors import InputError
from mlx_hyds.paths import user_path

RETRIES = 6  # in a row without one new byte; the pauses between them double
FIRST_PAUSE = 0.5


def open_files(path_or_repo: str | Path, revision: str | None = None) -> Files:
    """A folder if there is one of this name, and otherwise a repository."""
    path = user_path(path_or_repo)
    if path.is_dir():
        if revision is not None:
            raise InputError(f"--revision is for hub repositories, and {path} is a folder")
        return LocalFiles(path)
    if path.exists():
        raise InputError(f"{path} is a file: name the checkpoint's folder")
    return HubFiles(str(path_or_repo), revision)


class HubFiles(Files):
    """One commit of a repository. What the user's cache holds of it is read from there."""

    def __init__(self, repo: str, revision: str | None = None) -> None:
        self.name, self._revision = repo, revision
        self.small_files_read: list[str] = []
        self._locations: dict[str, str] = {}
        self._closed = threading.Event()
        self._remote_size = functools.cache(self._ask_size)
        with explained(repo):
            self.commit, self._files = self._look_up()

    def _look_up(self) -> tuple[str, list[str]]:
        try:
            api = hub.HfApi()
            info = api.model_info(
                self.name, revision=self._revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            )
        except (httpx.TransportError, errors.OfflineModeIsEnabled):
            config = hub.try_to_load_from_cache(self.name, "config.json", revision=self._revision)
            if not isinstance(config, str):
                raise
            snapshot = Path(config).parent
            held = [path for path in snapshot.rglob("*") if path.is_file()]
            return snapshot.name, [path.relative_to(snapshot).as_posix() for path in held]
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    def listing(self) -> list[str]:
        return sorted(file for file in self._files if "/" not in file)

    def exists(self, file: str) -> bool:
        return file in self._files

    def version(self, file: str) -> str:
        return self.commit

    def read_small(self, file: str) -> bytes | None:
        if self.exists(file):
            self.small_files_read.append(file)
        return super().read_small(file)

    def cached(self, file: str) -> Path | None:
        path = hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def download(self, file: str) -> None:
        """Put a file into the user's cache."""
        with explained(self.describe(file)):
            hub.hf_hub_download(self.name, file, revision=self._revision)

    def size(self, file: str) -> int:
        return path.stat().st_size if (path := self.cached(file)) else self._remote_size(file)

    def _ask_size(self, file: str) -> int:
        failures = 0
        with explained(self.describe(file)):
            while True:
                try:
                    return hub.get_hf_file_metadata(self._url(file)).size or 0
                except httpx.HTTPError as error:
                    failures = self._pause_or_raise(error, failures)

    def _pause_or_raise(self, error: httpx.HTTPError, failures: int) -> int:
        """Wait before another attempt, if one could help, and count the failure."""
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        passing = status is None or status in (408, 429) or status >= 500
        if not passing or failures == RETRIES or self._closed.wait(FIRST_PAUSE * 2**failures):
            raise error
        return failures + 1

    def close(self) -> None:
        self._closed.set()

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.commit)

    def read_into(self, file: str, offset: int, buffer: memoryview) -> None:
        if path := self.cached(file):
            read_file_into(path, offset, buffer)
            return
        done = failures = 0
        with explained(self.describe(file)):
            while done < len(buffer):
                try:
                    for chunk in self._stream(file, offset + done, len(buffer) - done):
                        if self._closed.is_set():
                            raise httpx.ReadError("nobody waits for these bytes any more")
                        buffer[done : done + len(chunk)] = chunk
                        done, failures = done + len(chunk), 0
                except httpx.HTTPError as error:
                    failures = self._pause_or_raise(error, failures)

    def _stream(self, file: str, offset: int, length: int) -> Iterator[bytes]:
        # The hub limits how often it redirects to its storage, and a release is 100,000 ranges.
        # So the signed address is used until it expires. Only the hub itself sees the token.
        url, location = self._url(file), self._locations.get(file)
        span = f"{offset}-{offset + length - 1}"
        headers = build_hf_headers(token=False if location else None)
        headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            location or url,
            headers=headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),
            retry_on_status_codes=429,  # the library knows how long a rate limit lasts
        ) as response:
            if location and response.is_client_error:
                self._locations.pop(file, None)
                return
            hub.utils.hf_raise_for_status(response)
            whole = offset == 0 and response.status_code == 200 and length == self.size(file)
            if not (
                whole or response.headers.get("Content-Range", "").startswith(f"bytes {span}/")
            ):
                raise InputError(
                    f"the server did not send bytes {span} of {self.describe(file)}: "
                    "download the repository with `hf download`, then run this again"
                )
            if response.url.netloc != httpx.URL(url).netloc:
                self._locations[file] = str(response.url)
            yield from response.iter_bytes()
            if not response.num_bytes_downloaded:
                raise httpx.ReadError("the reply was empty")


@contextlib.contextmanager
def explained(what: str, verb: str = "read") -> Iterator[None]:
    """Turn the hub's errors, which run to many lines, into one line each."""
    try:
        yield
    except errors.GatedRepoError:
        cause = "it is gated; ask for access on its hub page, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "there is no such folder, nor a hub repository open to you (see `hf auth login`)"
    except errors.RevisionNotFoundError:
        cause = "the repository has no such revision"
    except (httpx.HTTPError, errors.OfflineModeIsEnabled, errors.EntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, httpx.TransportError):
            cause = f"the hub does not answer ({cause}); the same command will continue"
    else:
        return
    raise InputError(f"cannot {verb} {what}: {cause}")
