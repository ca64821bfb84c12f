"""A repository on the Hugging Face hub, read by byte range so that no shard touches the disk.

The hub *resolves* a shard's name to a signed address on its CDN. It allows 3,000 resolves in five
minutes, and a release is 100,000 ranges. An address is good for an hour, but if the resolve had a
`Range` header, then for that range alone. So each file is resolved without one, and its address is
used until the CDN refuses it.
"""

import contextlib
import fnmatch
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from mlx_hyds.checkpoint.files import Files, LocalFiles, read_file_into
from mlx_hyds.checkpoint.foreign import refuse_foreign_file
from mlx_hyds.checkpoint.kept import NAME, kept_folder
from mlx_hyds.checkpoint.retries import Retries, describe, is_transient
from mlx_hyds.checkpoint.shards import shard_files
from mlx_hyds.errors import InputError
from mlx_hyds.paths import require_connected, user_path

MAX_REDIRECTS = 10
MAX_REFUSALS = 3  # of one read by the CDN, each at a new address, without a byte in between


def open_files(path_or_repo: str | Path, revision: str | None = None) -> "LocalFiles | HubFiles":
    """A folder if there is one of this name, and otherwise a kept model or a repository."""
    require_connected(path := user_path(path_or_repo))
    if not path.exists() and NAME.fullmatch(str(path_or_repo)):
        path = kept_folder(str(path_or_repo))
    if path.is_dir():
        if revision is not None:
            raise InputError(f"--revision is for hub repositories, and {path} is a folder")
        return LocalFiles(path)
    if path.exists():
        refuse_foreign_file(str(path))
        raise InputError(f"{path} is a file: name the checkpoint's folder")
    return HubFiles(str(path_or_repo), revision)


@dataclass(frozen=True, eq=False)
class _Address:
    """Where a file's bytes are served, as one resolve found."""

    url: str
    size: int
    on_hub: bool  # only the hub itself may see the user's token


class HubFiles(Files):
    """One commit of a repository. What the user's cache holds of it is read from there."""

    def __init__(self, repo: str, revision: str | None = None) -> None:
        self.name, self._revision = repo, revision
        self.small_files_read: list[str] = []
        self._addresses: dict[str, _Address] = {}
        self._resolving: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._retries = Retries()
        with explained(repo):
            self.commit, self._files = self._retries.run(self._look_up)

    def _look_up(self) -> tuple[str, list[str]]:
        """The commit and its files. If the hub is down, a whole copy in the cache will do."""
        try:
            info = hub.HfApi().model_info(
                self.name, revision=self._revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            )
        except (httpx.HTTPError, errors.OfflineModeIsEnabled) as error:
            if not isinstance(error, errors.OfflineModeIsEnabled) and not is_transient(error):
                raise
            if snapshot := whole_snapshot(self.name, self._revision):
                held = [path for path in snapshot.rglob("*") if path.is_file()]
                return snapshot.name, [path.relative_to(snapshot).as_posix() for path in held]
            if isinstance(error, errors.HfHubHTTPError):
                raise
            with explained(self.name):  # no network at the very start is not worth a wait
                raise
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    def listing(self, depth: int = 0) -> list[str]:
        return sorted(file for file in self._files if file.count("/") == depth)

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

        def request() -> None:
            try:
                if file == "config.json":  # the cache learns which commit to use when offline
                    hub.hf_hub_download(self.name, file, revision=self._revision)
                hub.hf_hub_download(self.name, file, revision=self.commit)
            except errors.LocalEntryNotFoundError as error:  # its word for a hub that is down
                raise error.__cause__ or error from None
            except (ConnectionError, TimeoutError) as error:  # Xet's words for it
                raise httpx.NetworkError(str(error)) from None

        with explained(self.describe(file)):
            self._retries.run(request)

    def snapshot(self, patterns: Iterable[str]) -> Path:
        """The cache's folder for this commit, once it holds config.json and the files that match.

        `snapshot_download` would give up in an outage, and finish its shards after Ctrl-C.
        """
        matching = (file for pattern in patterns for file in fnmatch.filter(self._files, pattern))
        for file in dict.fromkeys(["config.json", *matching]):
            if not self.cached(file):
                self.download(file)
        config = self.cached("config.json")
        assert config is not None
        return config.parent

    def size(self, file: str) -> int:
        if path := self.cached(file):
            return path.stat().st_size
        if address := self._addresses.get(file):
            return address.size
        with explained(self.describe(file)):
            return self._retries.run(lambda: self._address(file)).size

    def close(self) -> None:
        self._retries.cancel()

    def read_into(self, file: str, offset: int, buffer: memoryview) -> None:
        if path := self.cached(file):
            read_file_into(path, offset, buffer)
            return
        done = refusals = 0

        def read_the_rest() -> None:
            nonlocal done, refusals
            while done < len(buffer):
                address = self._address(file)
                try:
                    for chunk in self._stream(file, address, offset + done, len(buffer) - done):
                        if self._retries.cancelled:
                            return
                        buffer[done : done + len(chunk)] = chunk
                        done, refusals = done + len(chunk), 0
                except errors.HfHubHTTPError as error:
                    refusals += (expired := error.response.status_code in (400, 401, 403, 410))
                    if address.on_hub or not expired or refusals == MAX_REFUSALS:
                        raise
                    self._address(file, expired=address)

        with explained(self.describe(file)):
            self._retries.run(read_the_rest, progress=lambda: done)

    def _address(self, file: str, expired: _Address | None = None) -> _Address:
        """The file's address. Of all the threads that find it missing or expired, one resolves."""
        with self._resolving[file]:
            if self._addresses.get(file) is expired:
                self._addresses.pop(file, None)
            if file not in self._addresses:
                self._addresses[file] = _resolve(
                    hub.hf_hub_url(self.name, file, revision=self.commit)
                )
            return self._addresses[file]

    def _stream(self, file: str, address: _Address, offset: int, length: int) -> Iterator[bytes]:
        span = f"{offset}-{offset + length - 1}"
        headers = _headers(address.on_hub) | {"Range": f"bytes={span}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream(
            "GET", address.url, headers=headers, timeout=timeout
        ) as reply:
            hf_raise_for_status(reply)
            whole = reply.status_code == 200 and (offset, length) == (0, address.size)
            if not (whole or reply.headers.get("Content-Range", "").startswith(f"bytes {span}/")):
                raise InputError(
                    f"the server did not send bytes {span} of {self.describe(file)}: "
                    "download the repository with `hf download`, then run this again"
                )
            yield from reply.iter_bytes()
            if not reply.num_bytes_downloaded:
                raise httpx.ReadError("the reply was empty")


def whole_snapshot(repo: str, revision: str | None = None) -> Path | None:
    """The cache's folder for a revision, if it has the config and all the shards."""
    with explained(repo):
        config = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    files = LocalFiles(Path(config).parent)
    shards = shard_files(files)
    return files.folder if shards and all(map(files.exists, shards)) else None


def _resolve(url: str) -> _Address:
    """Follow the hub's redirects to a small file, or as far as the one that leads to the CDN.

    `get_hf_file_metadata` will not do: for a Xet file it asks for a reply that has no address.
    """
    client, timeout = hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
    origin = str(httpx.URL(url).join("/"))
    request = client.build_request("HEAD", url, headers=_headers(True), timeout=timeout)
    for _ in range(MAX_REDIRECTS):
        reply = client.send(request, follow_redirects=False)
        hf_raise_for_status(reply)
        request = reply.next_request or request
        size = reply.headers.get(constants.HUGGINGFACE_HEADER_X_LINKED_SIZE)
        if size or not reply.next_request:
            on_hub = str(request.url).startswith(origin)
            if not (size := size or reply.headers.get("Content-Length")):
                raise InputError(f"the server does not say how large {url} is")
            return _Address(str(request.url), int(size), on_hub)
    raise httpx.TooManyRedirects("the hub redirects in a circle")


def _headers(with_token: bool) -> dict[str, str]:
    return build_hf_headers(token=None if with_token else False) | {"Accept-Encoding": "identity"}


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
        cause = describe(error)
        if isinstance(error, httpx.TransportError):
            cause = f"the hub does not answer ({cause}); the same command will continue"
    else:
        return
    raise InputError(f"cannot {verb} {what}: {cause}")
