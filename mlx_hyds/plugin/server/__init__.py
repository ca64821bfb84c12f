"""mlx-lm's own server, with some of its parts replaced by subclasses that suit these models."""

import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial
from http.server import ThreadingHTTPServer
from typing import Any
from unittest import mock

from mlx_lm import server as stock

from mlx_hyds.errors import InputError
from mlx_hyds.parallel import ranks
from mlx_hyds.plugin.server.generator import Generator
from mlx_hyds.plugin.server.handler import Handler


class Server(ThreadingHTTPServer):
    generator: Generator
    request_queue_size = 128  # agents open many connections at once

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), self._handle)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on {host} port {port}: {error}") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_port}/v1"

    def service_actions(self) -> None:
        self.generator.raise_if_failed()

    def _handle(self, *connection: Any) -> Handler:
        return Handler(self.generator, *connection)


def serve(stock_arguments: Sequence[str], on_ready: Callable[[Server], None]) -> None:
    """Runs until it is interrupted or shut down. Calls `on_ready` once the model is loaded."""
    # mlx-lm parses its arguments, wires memory and starts the server in one function.
    with (
        mock.patch.object(sys, "argv", ["mlx_lm.server", *stock_arguments]),
        mock.patch.object(stock, "run", partial(_run, on_ready)),
    ):
        stock.main()


def _run(on_ready: Callable[[Server], None], host: str, port: int, provider: Any) -> None:
    if not ranks.is_first():
        generator = Generator(provider)
        generator.join()
        generator.raise_if_failed()
        return
    with Server(host, port) as server:  # first: a busy port should not cost a load
        server.generator = Generator(provider)
        try:
            on_ready(server)
            server.serve_forever()
        finally:
            server.generator.stop_and_join()
