"""A server in a process of its own, and a client light enough not to slow it."""

import json
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import psutil

from devtools.ranks import free_ports

OURS = ("mlx_hyds", "serve", "--disk-cache-gb", "0")  # or one process would warm the next
STOCK = ("mlx_lm", "server")
MAX_TOKENS = 200


@dataclass
class Server:
    port: int
    process: psutil.Process

    @contextmanager
    def post(self, path, body):
        """Yields the connection. Leaving the block closes it, whatever is still unread."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            yield connection


def events(response):
    """The JSON of each server-sent event, as it arrives."""
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


@contextmanager
def started(command, folder):
    (port,) = free_ports(1)
    options = ["--model", str(folder), "--port", str(port), "--max-tokens", str(MAX_TOKENS)]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([sys.executable, "-m", *command, *options], **quiet) as process:
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError(f"did not start: {' '.join([*command, *options])}")
                time.sleep(0.1)
            yield Server(port, psutil.Process(process.pid))
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
