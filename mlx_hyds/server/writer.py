"""What every API's answer is written with."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, Generic, TypeVar

from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.service import Service
from mlx_hyds.server.wire import Body, Json

B = TypeVar("B", bound=Body)


class Writer(ABC, Generic[B]):
    """Answers one request, whole or as server-sent events."""

    def __init__(self, body: B, service: Service) -> None:
        self.body, self.service = body, service

    @abstractmethod
    def whole(self, replies: Sequence[ReplyStream]) -> Json:
        """The response, once the replies have ended."""

    @abstractmethod
    def stream(self, replies: Sequence[ReplyStream]) -> AsyncIterator[str]:
        """The events of the response, as the replies are generated."""

    @abstractmethod
    def keep_alive(self) -> str:
        """An event that says nothing, for a client that would take silence for a dead server."""

    @abstractmethod
    def failure(self, error: Exception) -> str:
        """The last event of a stream that failed."""

    def reports_in_stream(self, error: Exception) -> bool:
        """Whether a client learns of this refusal by a `failure` event, not by the status."""
        return False


def to_wire(value: Json) -> str:
    """JSON in ASCII, which can carry any string that a request brought."""
    return json.dumps(value, separators=(",", ":"))


def data_event(value: Json) -> str:
    return f"data: {to_wire(value)}\n\n"


def named_event(kind: str, /, **fields: Any) -> str:
    return f"event: {kind}\n" + data_event({"type": kind, **fields})


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
