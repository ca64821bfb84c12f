import argparse

import mlx.core as mx

from mlx_hyds.cli import generating
from mlx_hyds.engine.options import Sampling
from mlx_hyds.paths import user_path
from mlx_hyds.tools.conversation import Conversation, Engine, storage
from mlx_hyds.tools.repl import Repl

HISTORY = "~/.cache/mlx_hyds/chat_history"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument("--system", "--system-prompt", help="the system text")
    parser.add_argument("--resume", metavar="PATH", help="take up a saved conversation")
    parser.add_argument("--seed", type=int, help="makes the replies repeatable")
    parser.add_argument("--no-history", action="store_true", help=f"keep nothing in {HISTORY}")


def run(args: argparse.Namespace) -> int:
    changes = generating.sampling_changes(args)
    # Loading takes minutes, so find the user's slips first.
    Sampling().changed(**changes)
    if args.resume:
        storage.read(user_path(args.resume))

    engine = Engine(
        args.model, adapter_path=args.adapter_path, kv_bits=args.kv_bits, pipeline=args.pipeline
    )
    chat = Conversation(engine)
    repl = Repl(chat, None if args.no_history else user_path(HISTORY))
    if args.resume:
        repl.resume(args.resume)
    chat.sampling = chat.sampling.changed(**changes)
    for name in ("system", "effort", "max_tokens"):
        if getattr(args, name) is not None:
            setattr(chat, name, getattr(args, name))
    if args.seed is not None:
        mx.random.seed(args.seed % 2**64)
    return repl.run()
