import argparse
import json
from dataclasses import asdict

from mlx_hyds.cli import generating
from mlx_hyds.engine.options import Sampling
from mlx_hyds.plugin.folder import find_model
from mlx_hyds.plugin.register import register
from mlx_hyds.plugin.server import Server, serve
from mlx_hyds.settings import GIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=int, default=8080, help="default: 8080; 0 picks a free one")
    parser.add_argument(
        "stock", nargs="*", metavar="-- OPTION", help="any further options of mlx_lm.server"
    )


def run(args: argparse.Namespace) -> None:
    register()
    folder, config = find_model(args.model)
    sampling = Sampling.of_checkpoint(folder).changed(**generating.sampling_changes(args))
    options = {
        "model": folder,
        "adapter_path": args.adapter_path,
        "host": args.host,
        "port": args.port,
        "allowed_origins": "",  # mlx-lm lets any web page read the replies
        "max_tokens": args.max_tokens or config.max_position_embeddings,
        "kv_bits": args.kv_bits,
        "chat_template_args": json.dumps({"reasoning_effort": args.effort}),
        **asdict(sampling),
    }
    words = [f"--{key.replace('_', '-')}={v}" for key, v in options.items() if v is not None]
    serve([*words, *["--pipeline"] * args.pipeline, *args.stock], _announce)


def _announce(server: Server) -> None:
    room = server.generator.room
    limits = f"context {room.context:,} tokens, {room.cache_budget / GIB:.2f} GiB for caches"
    print(f"Serving at {server.url} ({limits})", flush=True)
