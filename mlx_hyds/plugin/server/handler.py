"""One HTTP request, on its own thread."""

import json
from contextlib import suppress
from typing import Any

from mlx_lm import server as stock

from mlx_hyds.errors import InputError
from mlx_hyds.plugin.server import fields
from mlx_hyds.plugin.server.client import Client


class Handler(stock.APIHandler):
    response_generator: Any  # a Generator, until the request has a Client
    chat: fields.Chat | None = None

    @property
    def body(self) -> Any:
        return self._body

    @body.setter
    def body(self, body: Any) -> None:
        self._body = fields.tidy(body) if isinstance(body, dict) else body

    def validate_model_parameters(self) -> None:
        super().validate_model_parameters()
        fields.check(self.body, self.response_generator.room.config.vocab_size)
        if self.path.endswith("/chat/completions"):
            if not self.response_generator.model_provider.tokenizer.has_chat_template:
                raise InputError("this model has no chat format: use /v1/completions")
            self.chat = fields.read_chat(self.body)
            self.body |= {"messages": self.chat.messages, "tools": self.chat.tools}
            self.chat_template_kwargs = self.chat.template_options

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        generator = self.response_generator
        forced_call = self.chat.forced_call if self.chat else None
        try:
            request.prepared = generator.prepare(request, self.chat_template_kwargs, forced_call)
            length = len(request.prepared.tokens)
            self.max_tokens: int = generator.room.for_reply(length, self.max_tokens)
        except Exception as error:  # a checkpoint's template may raise anything
            self._send_json(400, {"error": str(error)})
            return
        self.response_generator = client = Client(generator, self.connection, self.chat)
        with generator.admission.admit(length, self.max_tokens), suppress(ConnectionError):
            client.raise_if_gone()
            super().handle_completion(request, stop_words)

    def handle_models_request(self) -> None:
        name = self.response_generator.cli_args.model
        context = self.response_generator.room.context
        model = {"id": name, "object": "model", "created": self.created, "max_model_len": context}
        listing = self.path.rstrip("/") == "/v1/models"
        self._send_json(200, {"object": "list", "data": [model]} if listing else model)

    def _send_json(self, status: int, value: Any) -> None:
        self._set_completion_headers(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())
