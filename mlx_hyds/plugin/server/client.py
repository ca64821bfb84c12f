"""Stands between one request's handler and the generation thread."""

import selectors
import socket
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mlx_hyds.chat.markup import Call, Tools
from mlx_hyds.plugin.server.fields import Chat
from mlx_hyds.plugin.server.generator import PINNED, Generator
from mlx_hyds.plugin.tokenizer import ChatTokenizer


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
        tokenizer = self._generator.model_provider.tokenizer
        if isinstance(tokenizer, ChatTokenizer):
            context.text_sm = tokenizer.reply_machine(args.stop_words)
        return context, _until_stop(self._while_there(responses), args.stop_words)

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


def _until_stop(responses: Iterator[Any], words: list[str]) -> Iterator[Any]:
    """mlx-lm stops only at a word's own tokens. One that merged with its neighbours, as a line
    break does with a full stop, it would cut out of the text and go on.
    """
    tail, longest = "", max(map(len, words), default=0)
    for response in responses:
        seen = tail + response.text
        if ends := [seen.index(word) + len(word) for word in words if word and word in seen]:
            # With a reason to finish, the handler would drop the text before the word too.
            yield replace(response, text=seen[len(tail) : min(ends)], finish_reason=None)
            return
        tail = seen[max(len(seen) - longest, 0) :]
        yield response
