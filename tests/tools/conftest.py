import os
import pty
import signal
import sys
import termios

import pytest

from devtools import hub_server
from mlx_hyds.checkpoint.kept import ALIASES
from mlx_hyds.tools import asking
from mlx_hyds.tools.demo import SAMPLES

SAMPLE = SAMPLES / "deepseek_v4"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with hub_server.serve(SAMPLE, tmp_path / "cache", monkeypatch, repo=ALIASES["flash"]) as state:
        yield state


@pytest.fixture
def keyboard(monkeypatch, capsys):
    """Answers questions on a terminal that is not standard input, after typing `ahead`."""
    typing, terminal = pty.openpty()
    monkeypatch.setattr(asking, "TERMINAL", os.ttyname(terminal))
    # In a session leader it becomes the controlling terminal, and closing it would hang up.
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def type_on_it(*answers, ahead=""):
        left, flush = list(answers), termios.tcflush

        def flush_and_answer(*args):
            flush(*args)
            os.write(typing, left.pop(0).encode())

        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        monkeypatch.setattr(termios, "tcflush", flush_and_answer)
        os.write(typing, ahead.encode())

    yield type_on_it
    os.close(typing)
    os.close(terminal)
    signal.signal(signal.SIGHUP, handler)
