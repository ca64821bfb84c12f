"""The response and its events, valid both by OpenAI's types and by Open Responses' schema."""

import itertools
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from mlx_hyds.chat.parser import Closed, Delta, Opened, ReplyPart
from mlx_hyds.chat.request import ANY_OBJECT, at_most
from mlx_hyds.errors import ContextOverflow
from mlx_hyds.server.errors import openai_error
from mlx_hyds.server.openai_responses.body import ResponsesBody
from mlx_hyds.server.openai_responses.tools import TOOL_SEARCH
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.service import Service
from mlx_hyds.server.wire import Json, ResponseFormat, schema_of
from mlx_hyds.server.writer import Writer, named_event, new_id


class ResponsesWriter(Writer[ResponsesBody]):
    """The reasoning is its own summary, and streams as one, since only those events are in both."""

    def __init__(self, body: ResponsesBody, service: Service) -> None:
        super().__init__(body, service)
        self._id, self._created = new_id("resp_"), int(time.time())
        self._sequence = itertools.count()
        self._tools = body.declared()
        self._settings = _settings(body, service)
        self._output: list[Json] = []  # the items that are done

    def whole(self, replies: Sequence[ReplyStream]) -> Json:
        (reply,) = replies
        for part in reply.whole_parts():
            self._add(self._item(part, new_id("item_"), done=True))
        return self._final(reply)

    async def stream(self, replies: Sequence[ReplyStream]) -> AsyncIterator[str]:
        (reply,) = replies
        yield self._event("created", response=self._response("in_progress", **self._prompt()))
        yield self.keep_alive()
        item_id = ""
        async for event in reply:
            match event:
                case Opened(part) if self._item_type(part) in _STREAMED:
                    item_id = new_id("item_")
                    yield self._open(part, item_id)
                case Delta(part, text) if self._item_type(part) in _STREAMED:
                    yield self._text_event(part, item_id, "delta", delta=text)
                case Closed(part) if self._item_type(part) in _STREAMED:
                    yield self._close(part, item_id)
                case Closed(part) if not part.broken:
                    yield self._whole_call(part)
        final = self._final(reply)
        yield self._event(final["status"], response=final) + "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        """A real event: Codex's idle timer does not see comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def reports_in_stream(self, error: Exception) -> bool:
        """Codex knows a full context only by a failed response, which is how OpenAI reports it."""
        return self.body.stream and isinstance(error, ContextOverflow)

    def failure(self, error: Exception) -> str:
        described = openai_error(error)
        usual = "server_error" if described["type"] == "server_error" else "invalid_prompt"
        cause = {"code": described["code"] or usual, "message": described["message"]}
        failed = self._response("failed", error=cause)
        number = next(self._sequence)
        return named_event("error", sequence_number=number, **cause, error=described) + self._event(
            "failed", response=failed
        )

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)

    def _open(self, part: ReplyPart, item_id: str) -> str:
        item, index = self._item(part, item_id, done=False), len(self._output)
        events = self._event("output_item.added", output_index=index, item=item)
        if part.kind != "call":
            events += self._part_event(part, item_id, "added", "")
        return events

    def _close(self, part: ReplyPart, item_id: str) -> str:
        events = ""
        if part.kind != "call":
            events += self._text_event(part, item_id, "done", text=part.text)
            events += self._part_event(part, item_id, "done", part.text)
        elif self._item_type(part) == "function_call" and not part.broken:
            events += self._text_event(part, item_id, "done", name=part.name, arguments=part.text)
        item, index = self._item(part, item_id, done=True), len(self._output)
        self._add(item)
        return events + self._event("output_item.done", output_index=index, item=item)

    def _add(self, item: Json) -> None:
        self._output.append(item)
        if self.body.store:
            self.service.items.add(item)

    def _whole_call(self, part: ReplyPart) -> str:
        """A call whose input is not JSON text. A client could not tell that it was cut off."""
        item_id = new_id("item_")
        events = self._open(part, item_id)
        if self._item_type(part) == "custom_tool_call":
            events += self._text_event(part, item_id, "delta", delta=_free_text(part))
            events += self._text_event(part, item_id, "done", input=_free_text(part))
        return events + self._close(part, item_id)

    def _text_event(self, part: ReplyPart, item_id: str, step: str, **fields: Any) -> str:
        if part.kind != "call":
            fields[_INDEXES[part.kind]] = 0
        if part.kind == "content":
            fields["logprobs"] = []
        kind = f"{_TEXTS[self._item_type(part)]}.{step}"
        return self._event(kind, item_id=item_id, output_index=len(self._output), **fields)

    def _part_event(self, part: ReplyPart, item_id: str, step: str, text: str) -> str:
        kind = "reasoning_summary_part" if part.kind == "reasoning" else "content_part"
        place = {"item_id": item_id, "output_index": len(self._output), _INDEXES[part.kind]: 0}
        return self._event(f"{kind}.{step}", **place, part=_content(part, text))

    def _item_type(self, part: ReplyPart) -> str:
        if part.kind != "call":
            return "message" if part.kind == "content" else "reasoning"
        declared = self._tools.get(part.name)
        return _CALLS[declared.definition.type if declared else "function"]

    def _item(self, part: ReplyPart, item_id: str, done: bool) -> Json:
        """An output item; unless it is `done`, as a stream opens it."""
        status = "in_progress" if not done else "incomplete" if part.broken else "completed"
        item: Json = {"id": item_id, "type": self._item_type(part), "status": status}
        parts = [_content(part, part.text)] if done else []
        if part.kind == "content":
            return item | {"role": "assistant", "content": parts}
        if part.kind == "reasoning":
            if "reasoning.encrypted_content" in self.body.include:
                item["encrypted_content"] = "unencrypted"  # the AI SDK drops reasoning without it
            raw = [each | {"type": "reasoning_text"} for each in parts]
            return item | {"summary": parts, "content": raw}
        item["call_id"] = part.call_id
        if item["type"] == "tool_search_call":
            return item | {"execution": "client", "arguments": part.arguments}
        declared = self._tools.get(part.name)
        item["name"] = declared.name if declared else part.name
        if declared and declared.namespace:
            item["namespace"] = declared.namespace
        if item["type"] == "custom_tool_call":
            return item | {"input": _free_text(part) if done else ""}
        return item | {"arguments": part.text if done else ""}

    def _final(self, reply: ReplyStream) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.tokens,
        }
        fields = {"usage": usage, **self._prompt()}
        if reply.ending == "length" and not self.body.prompt_cache_options.prewarm:
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", **fields, incomplete_details=details)
        return self._response("completed", **fields, completed_at=int(time.time()))

    def _prompt(self) -> Json:
        """The long fields, which only the first and the last event repeat, and no keep-alive."""
        functions = (one.tool(deferred=False)["function"] for one in self._tools.values())
        tools = [{"type": "function", "strict": False, **function} for function in functions]
        return {"instructions": self.body.instructions, "tools": tools}

    def _response(self, status: str, **fields: Any) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "output": [] if status == "in_progress" else self._output,
            "tools": [],
            **dict.fromkeys(
                ("completed_at", "error", "incomplete_details", "instructions", "usage")
            ),
            **self._settings,
            **fields,
        }


def _settings(body: ResponsesBody, service: Service) -> Json:
    """The fields of a response that say how it was made."""
    sampling, penalties = service.sampling.changed(**body.sampling()), body.penalties()
    level = at_most(body.effort(service.effort), service.max_effort)
    summary = None if body.reasoning.summary == "none" else body.reasoning.summary
    choice = body.tool_choice
    if isinstance(choice, dict) and "tools" in choice:
        choice = {"mode": "auto"} | choice
    kept = ("model", "parallel_tool_calls", "max_tool_calls", "metadata")
    return {
        **{name: getattr(body, name) for name in (*kept, "prompt_cache_key", "safety_identifier")},
        "tool_choice": choice,
        "text": {"format": _format(body.text.format), "verbosity": body.text.verbosity},
        "reasoning": {"effort": "xhigh" if level == "max" else level, "summary": summary},
        "max_output_tokens": body.max_tokens,
        "temperature": sampling.temp,
        "top_p": sampling.top_p,
        "presence_penalty": penalties.presence_penalty,
        "frequency_penalty": penalties.frequency_penalty,
        "top_logprobs": 0,
        "truncation": "disabled",
        "service_tier": "default",
        "previous_response_id": None,
        "background": False,
        "store": False,  # its items may be, but it cannot be retrieved
    }


def _format(wanted: ResponseFormat | None) -> Json:
    schema = schema_of(wanted)
    if wanted is None or schema in (None, ANY_OBJECT):
        return schema or {"type": "text"}
    about = {"name": wanted.name, "description": wanted.description or None}
    return {"type": "json_schema", **about, "schema": schema, "strict": True}


_CALLS = {
    "function": "function_call",
    "custom": "custom_tool_call",
    TOOL_SEARCH: "tool_search_call",
}
_TEXTS = {
    "reasoning": "reasoning_summary_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_INDEXES = {"reasoning": "summary_index", "content": "content_index"}
_STREAMED = ("reasoning", "message", "function_call")


def _content(part: ReplyPart, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _free_text(part: ReplyPart) -> str:
    """A custom tool's input: the model's one argument, whatever it called it, or else them all."""
    match list((part.arguments or {}).values()):
        case [str(text)]:
            return text
    return part.text
