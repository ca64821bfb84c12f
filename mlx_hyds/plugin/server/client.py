"""Stands between one request's handler and the generation thread."""

import selectors
import socket
from collections.abc import Callable, Iterator
from typing import Any

from mlx_hyds.chat.markup import Call, Tools
from mlx_hyds.plugin.server.fields import Chat
from mlx_hyds.plugin.server.generator import PINNED, Generator


class Client:
    """mlx-lm notices that a client has gone only by writing to it, so never unless it streams."""

    def __init__(self, generator: Generator, connection: socket.socket, chat: Chat | None) -> None:
        self.cli_args = generator.cli_args
        self._generator, self._connection, self._chat = generator, connection, chat

    def generate(
        self, request: Any, args: Any, progress_callback: Callable[[int, int], None]
    ) -> tuple[Any, Iterator[Any]]:
        def on_progress(done: int, total: int) -> None:
            self.raise_if_gone()
            progress_callback(done, total)

        args.model = PINNED
        context, responses = self._generator.generate(request, args, on_progress)
        context.tool_parser = self._parse_calls
        return context, self._while_there(responses)

    def raise_if_gone(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ)
            if selector.select(0) and not self._connection.recv(1, socket.MSG_PEEK):
                raise ConnectionAbortedError

    def _while_there(self, responses: Iterator[Any]) -> Iterator[Any]:
        for response in responses:
            self.raise_if_gone()
            yield response

    def _parse_calls(self, text: str, tools: Tools) -> list[Call]:
        markup, chat = self._generator.model_provider.tokenizer.markup, self._chat
        if chat and chat.forced_call is not None:  # its beginning was in the prompt
            text = markup.begin_call(chat.forced_call) + text
        calls = markup.parse_calls(text, tools)
        return calls[:1] if chat and chat.single_call else calls
