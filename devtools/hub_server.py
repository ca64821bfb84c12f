"""A hub on loopback: one repository, whose shards are served from a second, storage, address."""

import contextlib
import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

from mlx_hyds.checkpoint import hub

REPO = "maker/model"
COMMIT = "c0ffee" + "0" * 34


class Hub:
    """Tests set the attributes to make it misbehave, and read them to see what was asked."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.token = None  # the repository is gated behind it
        self.drop_every = 0  # every n-th range stops half way
        self.bytes_left = float("inf")  # after these, the storage hangs up on everybody
        self.uses_per_address = float("inf")  # then the signed address expires
        self.ignore_ranges = False
        self.statuses = iter(())  # the next requests for shards fail with these
        self.dropped = self.shard_bytes = 0
        self.address_uses = []  # one count for each redirect
        self.ranges, self.storage_tokens = [], []
        self.before_range = lambda: None
        self.lock = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
        self.close_connection = sent is not None

    def do_GET(self):
        state, url = self.server.state, urlsplit(self.path)
        path = unquote(url.path)
        if path.startswith("/storage/"):
            state.storage_tokens.append(self.headers["Authorization"])
            with state.lock:
                state.address_uses[int(url.query)] += 1
                expired = state.address_uses[int(url.query)] > state.uses_per_address
            if expired:
                return self.reply(403)
            return self.send_file(state.folder / path.removeprefix("/storage/"))
        if path.startswith(f"/api/models/{REPO}"):
            if path.partition("/revision/")[2] not in ("", "main", "v2", COMMIT):
                return self.reply(404, X_Error_Code="RevisionNotFound")
            files = [p.relative_to(state.folder) for p in state.folder.rglob("*") if p.is_file()]
            info = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": str(f)} for f in files]}
            return self.reply(200, json.dumps(info).encode())
        if not path.startswith(f"/{REPO}/resolve/"):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if state.token and self.headers["Authorization"] != f"Bearer {state.token}":
            return self.reply(401, X_Error_Code="GatedRepo")

        name = path.split("/", 5)[5]
        file = state.folder / name
        known = {"X_Repo_Commit": COMMIT, "ETag": hashlib.sha256(name.encode()).hexdigest()}
        if not name.endswith(".safetensors"):
            return self.send_file(file, **known)
        if status := next(state.statuses, None):
            return self.reply(status)
        with state.lock:
            location = f"{state.storage}/storage/{name}?{len(state.address_uses)}"
            state.address_uses.append(0)
        return self.reply(302, Location=location, X_Linked_Size=file.stat().st_size, **known)

    do_HEAD = do_GET

    def send_file(self, file, **headers):
        state, data = self.server.state, file.read_bytes()
        if "Range" not in self.headers or state.ignore_ranges:
            return self.reply(200, data, **headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body, sent = data[first : last + 1], None
        if file.suffix == ".safetensors":
            state.before_range()
            with state.lock:
                state.ranges.append((file.name, first, last + 1))
                if state.bytes_left < len(body):
                    sent = state.bytes_left = 0
                elif state.drop_every and len(state.ranges) % state.drop_every == 0:
                    sent = len(body) // 2
                state.dropped += sent is not None
                state.shard_bytes += len(body[:sent])
                state.bytes_left -= len(body[:sent])
        span = f"bytes {first}-{last}/{len(data)}"
        return self.reply(206, body, sent, Content_Range=span, **headers)


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):  # clients may hang up
            raise


@contextlib.contextmanager
def serve(folder, cache, monkeypatch):
    """Point huggingface_hub at a new `Hub` and an empty cache, with no token and no pauses."""
    state = Hub(folder)
    servers = [Server(("127.0.0.1", 0), Handler) for _ in range(2)]
    endpoint, state.storage = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for server in servers:
        server.state = state
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(Path(cache, "no-token")))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(hub, "FIRST_PAUSE", 0)
    huggingface_hub.close_session()
    try:
        yield state
    finally:
        huggingface_hub.close_session()
        for server in servers:
            server.shutdown()
            server.server_close()
