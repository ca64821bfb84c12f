"""A mock of the Hugging Face hub on loopback: one repository, and a CDN at a second address.

It follows the real hub's documented or reported rules:
- A resolve redirects to a signed address, which lasts an hour. If the resolve had a `Range`, the
  CDN answers any other range with `403 Auth failed: invalid range`.
- A resolve that accepts Xet's file information gets that, and no address.
- A small file is redirected within the hub.
- Past 3,000 resolves in five minutes comes a 429, whose `RateLimit` header says for how long.
"""

import contextlib
import hashlib
import json
import math
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

from mlx_hyds.checkpoint.retries import Retries

REPO = "maker/model"
COMMIT = "c0ffee" + "0" * 34
ADDRESS_SECONDS, QUOTA_SECONDS = 3600, 300


class Signature(NamedTuple):
    range: str | None
    expires: float


class Hub:
    """Tests set the attributes to make it misbehave, and read them to see what was asked."""

    def __init__(self, folder, repo=REPO):
        self.folder, self.repo = Path(folder), repo
        self.endpoint = self.cdn = None  # the two addresses, while it runs
        self.commits = [COMMIT]  # the last is the head
        self.token = None  # the repository is gated behind it
        self.quota = 3000
        self.skipped = 0  # seconds that the clock is ahead
        self.down_until = 0  # the time before which every connection is dropped
        self.drop_every = 0  # every n-th range stops half way
        self.bytes_left = math.inf  # after these, the CDN hangs up on everybody
        self.ignore_ranges = False
        self.api_statuses = iter(())  # the next look-ups of the repository fail with these
        self.statuses = iter(())  # the next resolves of shards fail with these
        self.cdn_statuses = iter(())  # and the next requests to the CDN with these
        self.before_range = lambda: None
        self.dropped = self.shard_bytes = self.rate_limited = 0
        self.resolves = Counter()  # by file
        self.signatures, self.ranges, self.cdn_tokens = [], [], []
        self.lock = threading.Lock()
        self._started, self._spent = time.monotonic(), Counter()

    def now(self):
        return time.monotonic() - self._started + self.skipped

    def sleep(self, seconds):
        """Let time pass without waiting for it."""
        with self.lock:
            self.skipped += seconds

    def push(self):
        """Make a new head with the same files, as an edit of the model card nearly does."""
        self.commits.append(f"{len(self.commits):040x}")

    def sizes(self):
        files = filter(Path.is_file, self.folder.rglob("*"))
        return {str(path.relative_to(self.folder)): path.stat().st_size for path in files}

    def commit_of(self, revision):
        if revision in ("", "main", "v2"):
            return self.commits[-1]
        return revision if revision in self.commits else None

    def spend_resolve(self, file):
        """Count a resolve. Returns the seconds until the quota is reset if it is spent."""
        with self.lock:
            window, elapsed = divmod(self.now(), QUOTA_SECONDS)
            if self._spent[window] >= self.quota:
                self.rate_limited += 1
                return int(QUOTA_SECONDS - elapsed)
            self._spent[window] += 1
            self.resolves[file] += 1
            return None

    def shard_resolves(self):
        return {file: n for file, n in self.resolves.items() if file.endswith(".safetensors")}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", sent=None, **headers):
        """Send a reply, and hang up after `sent` bytes of the body if that is given."""
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
        self.close_connection = sent is not None

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path = unquote(url.path)
        if hub.now() < hub.down_until:
            self.close_connection = True
            return None
        if path.startswith("/cdn/"):
            return self.cdn(hub, path.removeprefix("/cdn/"), hub.signatures[int(url.query)])
        if path.partition("/revision/")[0] == f"/api/models/{hub.repo}":
            return self.model_info(hub, path.partition("/revision/")[2])
        if path.startswith(f"/api/models/{hub.repo}/tree/"):
            return self.tree(hub)
        if not path.startswith((f"/{hub.repo}/resolve/", "/api/resolve-cache/")):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, X_Error_Code="GatedRepo")
        if path.startswith("/api/resolve-cache/"):
            commit, name = path.removeprefix("/api/resolve-cache/").split("/", 1)
            return self.send_file(hub, name, **identity(commit, name))
        revision, name = path.split("/", 5)[4:]
        return self.resolve(hub, hub.commit_of(revision), name)

    do_HEAD = do_GET

    def model_info(self, hub, revision):
        if status := next(hub.api_statuses, None):
            return self.reply(status)
        if not (commit := hub.commit_of(revision)):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        info = {"id": hub.repo, "sha": commit, "siblings": [{"rfilename": f} for f in hub.sizes()]}
        return self.reply(200, json.dumps(info).encode())

    def tree(self, hub):
        """All files, as `snapshot_download` asks for them."""
        entries = [
            {"type": "file", "path": name, "size": size, "oid": identity("", name)["ETag"]}
            for name, size in hub.sizes().items()
        ]
        return self.reply(200, json.dumps(entries).encode())

    def resolve(self, hub, commit, name):
        if (reset := hub.spend_resolve(name)) is not None:
            limit = f'"resolvers";r=0;t={reset}'
            policy = f'"fixed window";"resolvers";q={hub.quota};w={QUOTA_SECONDS}'
            return self.reply(429, RateLimit=limit, RateLimit_Policy=policy)
        if not (hub.folder / name).is_file():
            return self.reply(404, X_Error_Code="EntryNotFound")
        if not name.endswith(".safetensors"):
            location = f"/api/resolve-cache/{commit}/{quote(name)}"
            return self.reply(307, Location=location, **identity(commit, name))
        if status := next(hub.statuses, None):
            return self.reply(status)
        linked = identity(commit, name) | {"X_Linked_Size": (hub.folder / name).stat().st_size}
        if "xet-fileinfo" in self.headers.get("Accept", ""):
            return self.reply(200, b"{}", **linked)
        with hub.lock:
            location = f"{hub.cdn}/cdn/{quote(name)}?{len(hub.signatures)}"
            hub.signatures.append(Signature(self.headers["Range"], hub.now() + ADDRESS_SECONDS))
        return self.reply(302, Location=location, **linked)

    def cdn(self, hub, name, signature):
        hub.cdn_tokens.append(self.headers["Authorization"])
        if status := next(hub.cdn_statuses, None):
            return self.reply(status)
        if hub.now() > signature.expires:
            return self.reply(403, b"Auth failed: expired")
        if signature.range not in (None, self.headers["Range"]):
            return self.reply(403, b"Auth failed: invalid range")
        return self.send_file(hub, name)

    def send_file(self, hub, name, **headers):
        file = hub.folder / name
        if "Range" not in self.headers or hub.ignore_ranges:
            return self.reply(200, file.read_bytes(), **headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(file, "rb") as stream:
            stream.seek(first)
            body, sent = stream.read(last + 1 - first), None
        if file.suffix == ".safetensors":
            hub.before_range()
            with hub.lock:
                hub.ranges.append((file.name, first, last + 1))
                if hub.bytes_left < len(body):
                    sent = hub.bytes_left = 0
                elif hub.drop_every and len(hub.ranges) % hub.drop_every == 0:
                    sent = len(body) // 2
                hub.dropped += sent is not None
                hub.shard_bytes += len(body[:sent])
                hub.bytes_left -= len(body[:sent])
        span = f"bytes {first}-{last}/{file.stat().st_size}"
        return self.reply(206, body, sent, Content_Range=span, **headers)


def identity(commit, name):
    return {"X_Repo_Commit": commit, "ETag": hashlib.sha256(name.encode()).hexdigest()}


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):  # clients may hang up
            raise


@contextlib.contextmanager
def running(hub):
    """Serve a `Hub`. Another process reaches it with `HF_ENDPOINT` set to its `endpoint`."""
    servers = [Server(("127.0.0.1", 0), Handler) for _ in range(2)]
    hub.endpoint, hub.cdn = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for server in servers:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()


@contextlib.contextmanager
def serve(folder, cache, monkeypatch, repo=REPO):
    """Point this process at a new `Hub`, with an empty cache and no token. Pauses take no time."""
    with running(Hub(folder, repo)) as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(Path(cache, "no-token")))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(Retries, "sleep", hub.sleep)
        huggingface_hub.close_session()
        try:
            yield hub
        finally:
            huggingface_hub.close_session()
