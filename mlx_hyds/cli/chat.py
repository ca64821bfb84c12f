"""`mlx_hyds chat`."""

import argparse
import io
import sys
from contextlib import closing

import mlx.core as mx

from mlx_hyds.cli import generating
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import InputError
from mlx_hyds.parallel import ranks
from mlx_hyds.paths import home, user_path
from mlx_hyds.tools.conversation import Conversation, storage
from mlx_hyds.tools.repl import Repl
from mlx_hyds.tools.repl.autosave import Autosave, ChatKind, last_chat

HISTORY = "chat_history"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument(
        "-p", "--prompt", metavar="TEXT", help="answer this, with standard input appended, and exit"
    )
    parser.add_argument("--system", "--system-prompt", help="the system text")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", metavar="PATH", help="take up a saved conversation")
    earlier.add_argument(
        "-c", "--continue", dest="go_on", action="store_true", help="take up the last conversation"
    )
    parser.add_argument("--seed", type=int, help="makes the replies repeatable")
    parser.add_argument(
        "--no-history", action="store_true", help="keep nothing of this chat on disk"
    )


def run(args: argparse.Namespace) -> int:
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # a closed one is as good as empty
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # as the input is, whatever the locale
    # Loading takes minutes, so find the user's slips first.
    Sampling().changed(**generating.sampling_changes(args))
    once = args.prompt is not None
    kind = ChatKind.PROMPT if once else ChatKind.TYPED if sys.stdin.isatty() else ChatKind.PIPED
    last = last_chat(home(), kind) if args.go_on else None
    if args.go_on and ranks.is_first() and last is None:
        raise InputError("there is no earlier conversation to continue")
    if (args.resume or last) and ranks.is_first():
        storage.read(last or user_path(args.resume))
    if args.no_history:
        args.disk_cache_gb = 0

    with closing(generating.open_engine(args)) as engine:
        if not ranks.is_first():
            engine.follow()
            return 0
        history = None if args.no_history or once else home() / HISTORY
        autosave = None if args.no_history else Autosave(home(), kind)
        repl = Repl(Conversation(engine), history, autosave)
        if last is not None:
            repl.continue_from(last)
        elif args.resume:
            repl.resume(args.resume)
        _apply_options(args, repl.conversation)
        if not once:
            return repl.run()
        repl.answer_once("\n\n".join(filter(None, [args.prompt, _piped_text()])))
        return 0


def _apply_options(args: argparse.Namespace, chat: Conversation) -> None:
    chat.sampling = chat.sampling.changed(**generating.sampling_changes(args))
    for name in ("system", "effort", "thinking_budget", "max_tokens"):
        if getattr(args, name) is not None:
            setattr(chat, name, getattr(args, name))
    if args.seed is not None:
        mx.random.seed(args.seed % 2**64)


def _piped_text() -> str:
    if sys.stdin.isatty():
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None
