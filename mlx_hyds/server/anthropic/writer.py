"""The message that answers a request, and its events."""

from collections.abc import AsyncIterator, Sequence

from mlx_hyds.chat.parser import Closed, Delta, Opened, ReplyPart
from mlx_hyds.server.anthropic.body import MessagesBody
from mlx_hyds.server.errors import anthropic_error
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.wire import Json
from mlx_hyds.server.writer import Writer, named_event, new_id


class MessagesWriter(Writer[MessagesBody]):
    def whole(self, replies: Sequence[ReplyStream]) -> Json:
        (reply,) = replies
        content = [_block(part, part.text) for part in reply.whole_parts()]
        return self._message(content, self._stop(reply), _usage(reply))

    async def stream(self, replies: Sequence[ReplyStream]) -> AsyncIterator[str]:
        (reply,) = replies
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": 0}
        unfinished = {"stop_reason": None, "stop_sequence": None}
        yield named_event("message_start", message=self._message([], unfinished, usage))
        index = -1
        async for event in reply:
            match event:
                case Opened(part):
                    index += 1
                    empty = _block(part, "")
                    yield named_event("content_block_start", index=index, content_block=empty)
                case Delta(part, text):
                    kind, name = _DELTAS[part.kind]
                    yield named_event(
                        "content_block_delta", index=index, delta={"type": kind, name: text}
                    )
                case Closed(part):
                    if part.kind == "reasoning":
                        delta = {"type": "signature_delta", "signature": _SIGNATURE}
                        yield named_event("content_block_delta", index=index, delta=delta)
                    yield named_event("content_block_stop", index=index)
        yield named_event("message_delta", delta=self._stop(reply), usage=_usage(reply))
        yield named_event("message_stop")

    def keep_alive(self) -> str:
        return named_event("ping")

    def failure(self, error: Exception) -> str:
        return named_event("error", error=anthropic_error(error))

    def _message(self, content: list[Json], stop: Json, usage: Json) -> Json:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        return {**head, "model": self.body.model, "content": content, **stop, "usage": usage}

    def _stop(self, reply: ReplyStream) -> Json:
        reason = "end_turn"
        match reply.ending:
            case "stop_string":
                return {"stop_reason": "stop_sequence", "stop_sequence": reply.parser.stopped}
            case "length" if reply.tokens < (self.body.max_tokens or 0):
                reason = "model_context_window_exceeded"
            case "length":
                reason = "max_tokens"
            # Anthropic's client completes a broken call's JSON, and on `tool_use` would run it.
            case "tool_calls" if not (self.body.stream and any(p.broken for p in reply.parts)):
                reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": None}


_SIGNATURE = "unsigned"  # never checked, but clients drop thinking that has none
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _block(part: ReplyPart, text: str) -> Json:
    """A content block; with no text, as a stream opens it."""
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if part.kind == "content":
        return {"type": "text", "text": text}
    arguments = part.arguments if text else {}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}


def _usage(reply: ReplyStream) -> Json:
    """Unlike OpenAI's, `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.tokens,
    }
