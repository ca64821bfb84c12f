"""Asks the server on a port of this machine what it serves."""

import json
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from select import select
from typing import NamedTuple

import psutil

from mlx_hyds.errors import InputError

HOST = "127.0.0.1"
ANSWER_SECONDS = 3.0


class RunningServer(NamedTuple):
    port: int
    model: str
    context: int
    api_key: str | None = None

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def find_server(port: int, api_key: str | None) -> RunningServer | None:
    """None if the port is free. Waits for a server that is loading, and refuses other programs."""
    try:
        status, body = _list_models(port, api_key)
    except ConnectionRefusedError:
        return None
    except (OSError, HTTPException):
        status, body = 0, b""
    if status == 401:
        problem = "refuses this --api-key" if api_key else "has a key: give it with --api-key"
        raise InputError(f"the server on port {port} {problem}, or pick another --port")
    with suppress(ValueError):
        match json.loads(body):
            case {"data": [{"owned_by": "mlx_hyds", "id": str(name), "max_model_len": int(size)}]}:
                return RunningServer(port, name, size, api_key)
    raise InputError(f"port {port} does not answer as `mlx_hyds serve` does: pick another --port")


def _list_models(port: int, api_key: str | None) -> tuple[int, bytes]:
    """By `http.client`, which follows no proxy and no redirect."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with closing(HTTPConnection(HOST, port, timeout=ANSWER_SECONDS)) as connection:
        connection.request("GET", "/v1/models", headers=headers)
        # Our server opens its port before it loads the model, and answers afterwards.
        if not select([connection.sock], [], [], ANSWER_SECONDS)[0] and _is_ours(port):
            print(f"Waiting for the server on port {port} to load its model.", file=sys.stderr)
            connection.sock.settimeout(None)
        response = connection.getresponse()
        return response.status, response.read(2**16)


def _is_ours(port: int) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            serves = "serve" in words and any("mlx_hyds" in word for word in words)
            if serves and any(each.laddr.port == port for each in process.net_connections("tcp")):
                return True
    return False
