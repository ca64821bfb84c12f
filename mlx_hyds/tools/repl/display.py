"""Shows replies: formatted on a terminal, and on a pipe exactly as the model wrote them."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import TextIO

import mlx.core as mx
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.segment import SegmentLines
from rich.text import Text

from mlx_hyds.settings import GIB
from mlx_hyds.tools.conversation import Piece, Statistics
from mlx_hyds.tools.repl.markdown import Blocks, render, visible

_MAX_SHOWN = 1000  # characters
_REDRAW_SECONDS = 0.1
_ENDINGS = {"interrupted": "stopped", "length": "cut off at the token limit"}


class Display:
    """Answers go to standard output and all else to standard error, so a pipe gets only them."""

    def __init__(self) -> None:
        self.answers = Console(highlight=False)
        self.notes = Console(highlight=False, stderr=True)
        self._prefill: Progress | None = None

    def note(self, text: str, style: str = "dim") -> None:
        self.notes.print(Text(visible(text), style), soft_wrap=True)

    def error(self, error: Exception) -> None:
        self.note(str(error), "red")

    def prefilled(self, done: int, total: int) -> None:
        if self._prefill is not None:
            self._prefill.update(self._prefill.task_ids[0], completed=done, total=total)

    def reply(self, pieces: Iterable[Piece], end: str) -> None:
        """Shows a reply as it comes. On a pipe, `end` follows the answer."""
        piped = not sys.stdout.isatty()  # rich would let FORCE_COLOR decide
        with self._progress_bar() as bar:
            for kind, run in groupby(pieces, lambda piece: piece.kind):
                bar.stop()
                texts = (piece.text for piece in run)
                if not piped:
                    self._formatted(texts, reasoning=kind == "reasoning")
                elif kind == "reasoning":
                    _write(map(visible, texts), sys.stderr, "\n")
                else:
                    _write(texts, sys.stdout, end)
                    if not end:  # both streams may lead to one terminal or file
                        self.notes.line()

    def past_message(self, role: str, text: str) -> None:
        """A message of a resumed chat. A question that held a file is shown by its ends."""
        if role == "assistant":
            self._formatted([text], reasoning=False)
            return
        if len(text) > _MAX_SHOWN:
            text = f"{text[: _MAX_SHOWN // 2]}\n[...]\n{text[-_MAX_SHOWN // 2 :]}"
        self.note(f"> {text}\n" if role == "user" else f"{role}: {text}\n", "cyan")

    def statistics(self, reply: Statistics, context: int) -> None:
        parts = [_ENDINGS[reply.finish_reason]] if reply.finish_reason in _ENDINGS else []
        if reply.reply_tokens:
            new = reply.prompt_tokens - reply.reused_tokens
            parts += [
                f"{reply.reply_tokens:,} tokens at {reply.decode_speed:,.1f}/s",
                *([str(reply.drafts)] if reply.drafts.rounds else []),
                *([str(reply.disk)] if reply.disk else []),
                f"read {new:,} at {reply.prefill_speed:,.0f}/s",
                f"context {reply.prompt_tokens + reply.reply_tokens:,} of {context:,}",
                f"{mx.get_active_memory() / GIB:.1f} GiB",
            ]
        self.note(" · ".join(parts))

    @contextmanager
    def _progress_bar(self) -> Iterator[Progress]:
        columns = "[dim]Reading", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        hidden = not self.notes.is_terminal
        self._prefill = Progress(
            *columns, console=self.notes, transient=True, disable=hidden, redirect_stdout=False
        )
        self._prefill.add_task("", total=None)
        with self._prefill:
            yield self._prefill

    def _formatted(self, texts: Iterable[str], reasoning: bool) -> None:
        console, blocks, drawn = self.answers, Blocks(), 0.0

        def commit(finished: list[str]) -> None:
            for block in filter(str.strip, finished):
                console.print(
                    SegmentLines([*render(block, console, reasoning), []], True), crop=False
                )

        if reasoning:
            console.print("Thinking", style="dim bold")
        try:
            # rich's own refresh thread races with `print`, and lines get lost or doubled.
            with Live(console=console, transient=True, auto_refresh=False) as live:
                for text in texts:
                    finished = blocks.feed(text)
                    if finished or time.monotonic() - drawn > _REDRAW_SECONDS:
                        height = max(console.height - 2, 1)
                        rows = render(blocks.tail(height, console.width), console, reasoning)
                        live.update(SegmentLines(rows[-height:], new_lines=True))
                        commit(finished)
                        live.refresh()
                        drawn = time.monotonic()
        finally:
            commit(blocks.close())


def _write(texts: Iterable[str], stream: TextIO, end: str) -> None:
    try:
        for text in texts:
            print(text, end="", file=stream, flush=True)
    finally:
        print(end=end, file=stream, flush=True)
