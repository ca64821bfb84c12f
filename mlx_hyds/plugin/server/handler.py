"""One HTTP request, on its own thread."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mlx_lm import server as stock

from mlx_hyds.errors import InputError
from mlx_hyds.plugin.server import fields
from mlx_hyds.plugin.server.client import Client


class _Refused(Exception):
    """Not a ValueError, which mlx-lm would answer in a shape that OpenAI's clients do not show."""


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a checkpoint's template may raise anything
        raise _Refused(str(error)) from error


class Handler(stock.APIHandler):
    response_generator: Any  # a Generator, until the request has a Client
    chat: fields.Chat | None = None
    _named_role = False

    @property
    def body(self) -> Any:
        return self._body

    @body.setter
    def body(self, body: Any) -> None:
        self._body = fields.tidy(body) if isinstance(body, dict) else body

    def do_POST(self) -> None:
        try:
            super().do_POST()
        except _Refused as error:
            self._send_json(
                400, {"error": {"message": str(error), "type": "invalid_request_error"}}
            )

    def validate_model_parameters(self) -> None:
        generator = self.response_generator
        with _refusing():
            fields.check_types(self.body)
            super().validate_model_parameters()
            fields.check_ranges(self.body, generator.room.config.vocab_size)
            if self.path.endswith("/chat/completions"):
                if not generator.model_provider.tokenizer.has_chat_template:
                    raise InputError("this model has no chat format: use /v1/completions")
                self.chat = fields.read_chat(self.body)
                self.body |= {"messages": self.chat.messages, "tools": self.chat.tools}
                self.chat_template_kwargs = self.chat.template_options

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        generator = self.response_generator
        forced_call = self.chat.forced_call if self.chat else None
        with _refusing():
            request.prepared = generator.prepare(request, self.chat_template_kwargs, forced_call)
            length = len(request.prepared.tokens)
            self.max_tokens: int = generator.room.for_reply(length, self.max_tokens)
        self.response_generator = client = Client(generator, self.connection, self.chat)
        with generator.admission.admit(length, self.max_tokens), suppress(ConnectionError):
            client.raise_if_gone()
            super().handle_completion(request, stop_words)

    def generate_response(self, *args: Any, **options: Any) -> dict[str, Any]:
        """mlx-lm names the role in every chunk, and OpenAI's client joins them like any text."""
        response = super().generate_response(*args, **options)
        if delta := response["choices"][0].get("delta"):
            if self._named_role:
                del delta["role"]
            self._named_role = True
        return response

    def handle_models_request(self) -> None:
        name = self.response_generator.cli_args.model
        context = self.response_generator.room.context
        model = {"id": name, "object": "model", "created": self.created, "max_model_len": context}
        listing = self.path.rstrip("/") == "/v1/models"
        self._send_json(200, {"object": "list", "data": [model]} if listing else model)

    def _send_json(self, status: int, value: Any) -> None:
        data = json.dumps(value).encode()
        self._set_completion_headers(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
