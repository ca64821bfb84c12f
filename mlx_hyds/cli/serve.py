import argparse
import logging
from contextlib import closing
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.logging import RichHandler

from mlx_hyds.chat.request import EFFORTS, effort_level
from mlx_hyds.cli import generating
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import InputError
from mlx_hyds.parallel import ranks
from mlx_hyds.server import live_view
from mlx_hyds.server.access import Access
from mlx_hyds.server.listening import Server, listen
from mlx_hyds.server.service import Service
from mlx_hyds.settings import GIB


def origins(text: str) -> list[str]:
    """As a browser spells them: in lower case, with no slash at the end."""
    return [origin.strip().lower().removesuffix("/") for origin in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument(
        "--max-effort", choices=EFFORTS, help="the highest effort, whatever a client asks for"
    )
    parser.add_argument(
        "--unload-after",
        type=generating.amount,
        metavar="SECONDS",
        help="free the model's memory when it has been idle this long; a request loads it again",
    )
    group = parser.add_argument_group("access")
    group.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    group.add_argument("--port", type=int, default=8080, help="default: 8080; 0 picks a free one")
    group.add_argument(
        "--api-key", help="a key that clients must send; required if other machines can connect"
    )
    group.add_argument(
        "--allowed-origins",
        type=origins,
        default=(),
        metavar="URL,URL",
        help="the web pages that may use the server (default: none; * for all)",
    )


def run(args: argparse.Namespace) -> None:
    changes = generating.sampling_changes(args)
    Sampling().changed(**changes)  # a bad value should not cost a load
    access = Access(args.host, args.api_key, args.allowed_origins)
    open_engine = partial(generating.open_engine, args, args.unload_after)
    if not ranks.is_first():
        with closing(open_engine()) as engine:
            engine.follow()
    else:
        with listen(access, args.port) as listener, closing(open_engine()) as engine:
            sampling = Sampling.of_checkpoint(engine.folder).changed(**changes)
            name = Path(args.model).expanduser().absolute().name  # clients never see the path
            service = Service(
                engine,
                name,
                sampling,
                args.effort,
                args.max_tokens,
                max_effort=effort_level(args.max_effort),
                thinking_budget=args.thinking_budget,
            )
            terminal = live_view.terminal()
            server = Server(service, access, listener, terminal)
            _start_log(terminal)
            _announce(server, engine)
            server.serve_forever()
    if engine.failure is not None:
        raise InputError(f"generation has failed: {engine.failure}")


def _start_log(terminal: Console | None) -> None:
    """On a terminal the lines go through its console, which keeps the live view below them."""
    handler: logging.Handler = logging.StreamHandler()
    if terminal is not None:
        handler = RichHandler(console=terminal, show_time=False, show_level=False, show_path=False)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", handlers=[handler])
    logging.getLogger("mlx_hyds").setLevel(logging.INFO)


def _announce(server: Server, engine: Engine) -> None:
    memory = engine.memory
    limits = f"context {memory.context:,} tokens, {memory.cache_budget / GIB:.2f} GiB for caches"
    if engine.disk is not None:
        limits += f", up to {engine.disk.limit / 1e9:.3g} GB of prompts kept in {engine.disk.path}"
    print(f"Serving at {server.url} ({limits})", flush=True)
