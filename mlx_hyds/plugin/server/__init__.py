"""mlx-lm's own server, with some of its parts replaced by subclasses that suit these models."""

import argparse
import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial
from http.server import ThreadingHTTPServer
from unittest import mock

from mlx_lm import server as stock

from mlx_hyds.errors import InputError
from mlx_hyds.plugin import ranks
from mlx_hyds.plugin.room import Room
from mlx_hyds.plugin.server.generator import Generator
from mlx_hyds.plugin.server.handler import Handler

OnReady = Callable[[str, Room], None]


def serve(stock_arguments: Sequence[str], on_ready: OnReady) -> None:
    """Runs until interrupted. `on_ready` gets the server's address once the model is loaded."""
    # mlx-lm parses its arguments, wires memory and starts the server in one function.
    with (
        mock.patch.object(sys, "argv", ["mlx_lm.server", *stock_arguments]),
        mock.patch.object(stock, "run", partial(_run, on_ready)),
    ):
        stock.main()


def _run(on_ready: OnReady, host: str, port: int, provider: stock.ModelProvider) -> None:
    if not ranks.first():
        Generator(provider).join()
        return
    with _listen(provider.cli_args) as http:  # first: a busy port should not cost a load
        generator = Generator(provider)
        try:
            http.RequestHandlerClass = partial(Handler, generator)
            name = f"[{host}]" if ":" in host else host
            on_ready(f"http://{name}:{http.server_port}/v1", generator.room)
            http.serve_forever()
        finally:
            generator.stop_and_join()


def _listen(args: argparse.Namespace) -> ThreadingHTTPServer:
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
        request_queue_size = 128  # agents open many connections at once

    try:
        return Server((args.host, args.port), Handler)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {args.host} port {args.port}: {error}") from None
