"""The queue, each request's progress and the memory, kept at the foot of a terminal."""

import os
import sys
import time
from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from mlx_hyds.engine.memory import MemoryUse
from mlx_hyds.server.activity import Activity, Task
from mlx_hyds.settings import GIB

MAX_ROWS = 8


def terminal() -> Console | None:
    """Standard error, if it is a terminal that no shell or other program is using meanwhile."""
    try:
        in_front = os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # a file or a pipe
        return None
    console = Console(stderr=True)
    return console if in_front and console.is_interactive else None


def view(activity: Activity, memory: MemoryUse, loaded: bool) -> RenderableType:
    columns = (Column(justify="right"), Column(), Column(), Column(no_wrap=True, ratio=1))
    rows = Table.grid(*columns, padding=(0, 1), expand=True)
    at_work_first = sorted(activity.tasks, key=lambda task: task.phase == "waiting")
    for task in at_work_first[:MAX_ROWS]:
        rows.add_row(f"#{task.number}", task.phase, *_progress(task))
    lines = (
        Text(line, "bold", no_wrap=True) for line in (_load(activity), _memory(memory, loaded))
    )
    return Group("", rows, *lines)


def _progress(task: Task) -> tuple[RenderableType, str]:
    done, total, _ = task.progress
    match task.phase:
        case "waiting":
            age = timedelta(seconds=int(time.monotonic() - task.arrived))
            return "", f"for {age}, with {task.prompt_tokens:,} tokens"
        case "prefill":
            return ProgressBar(total, done, width=12), task.describe_prefill()
    return "", f"{len(task.reply):,} tokens at {task.speed:,.1f}/s"


def _load(activity: Activity) -> str:
    waiting, running = activity.count("waiting"), len(activity.tasks) - activity.count("waiting")
    cached, prefilled, reply = map(activity.metrics.total, ("cached", "prefilled", "reply"))
    totals = f"tokens: {prefilled:,} prefilled, {cached:,} cached, {reply:,} replied"
    return f"{running} running, {waiting} waiting; {totals}"


def _memory(memory: MemoryUse, loaded: bool) -> str:
    used, usable, prefixes = (size / GIB for size in memory)
    detail = f"{prefixes:.2f} of it for earlier prompts" if loaded else "the model is not loaded"
    return f"memory: {used:.1f} of {usable:.1f} GiB, {detail}"
