"""The server that `launch` starts. It runs for as long as any launch is using its port.

Each launch holds a shared lock on the port's file, and the server stops once it can have that lock
alone. So it outlives the launch that started it if another needs it, and never outlives the last,
however that one ends.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from mlx_hyds import cli
from mlx_hyds.errors import InputError
from mlx_hyds.paths import home, require_connected
from mlx_hyds.tools.running_server import RunningServer, find_server

POLL_SECONDS = 0.2


class PortLease:
    """One launch's use of a port."""

    def __init__(self, port: int, file: TextIO) -> None:
        self.port, self._file = port, file
        self.process: subprocess.Popen | None = None

    def start_server(self, model: str, api_key: str | None) -> RunningServer:
        """Returns once the model is loaded. It has no terminal, so Ctrl-C does not reach it."""
        log = _file_of(self.port, "log")
        options = [f"--model={model}", f"--port={self.port}", "--yes"]
        options += [f"--api-key={api_key}"] if api_key else []
        lock = str(_file_of(self.port, "lock"))
        print(f"Starting a server for {model}. Its log is {log}", file=sys.stderr)
        with log.open("w") as output:
            self.process = subprocess.Popen(
                # -P, or a module in the user's project would be imported in place of ours.
                [sys.executable, "-P", "-m", __name__, lock, "serve", *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        while not _ends_within(self.process, POLL_SECONDS):
            loaded = "Serving at" in log.read_text(errors="replace")
            if loaded and (server := find_server(self.port, api_key)):
                return server
        last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
        raise InputError(f"the server ended with status {self.process.returncode}:\n{last_lines}")

    def end(self) -> None:
        """Waits for a server that it started to free its memory, unless others are using it."""
        if self.process is None or self.process.poll() is not None:
            return
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            print("The server stays until the last agent that uses it ends.", file=sys.stderr)
        else:
            self._file.close()
            self.process.wait()


@contextmanager
def leased(port: int) -> Iterator[PortLease]:
    """Waits for a server that is stopping."""
    with _file_of(port, "lock").open("a+") as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
        lease = PortLease(port, file)
        try:
            yield lease
        finally:
            lease.end()


def _file_of(port: int, suffix: str) -> Path:
    require_connected(folder := home() / "launch")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder / f"{port}.{suffix}"


def _ends_within(process: subprocess.Popen, seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _stop_when_unused(lock: str) -> None:
    fcntl.lockf(os.open(lock, os.O_RDWR), fcntl.LOCK_EX)  # held until this process has ended
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_unused, args=[sys.argv[1]], daemon=True).start()
    sys.argv[:2] = ["mlx_hyds"]
    sys.exit(cli.main())
