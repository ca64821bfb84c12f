"""Keeps the cache of an agent that leaves out its tools to ask for a summary, as Codex does."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from mlx_hyds.chat.deferred import is_deferred
from mlx_hyds.chat.messages import normalized
from mlx_hyds.chat.request import ChatRequest, Tool, ToolChoice

MAX_CHATS = 64


class ToolMemory:
    """The tools of recent chats. They stand near a prompt's start, so without them it is all new.

    A chat is known by its messages up to its first call, with that call's random id.
    """

    def __init__(self) -> None:
        self._tools: OrderedDict[bytes, Sequence[Tool]] = OrderedDict()
        self._lock = threading.Lock()

    def restored(self, chat: ChatRequest) -> ChatRequest:
        """The request, with any tools that its chat had shown again, but not to be called."""
        if (key := _key(chat)) is None:
            return chat
        # Tools that a search found are declared by the messages, and so stay.
        has_tools = not all(map(is_deferred, chat.tools))
        with self._lock:
            if has_tools:
                self._tools[key] = chat.tools
                self._tools.move_to_end(key)
                if len(self._tools) > MAX_CHATS:
                    self._tools.popitem(last=False)
            tools = self._tools.get(key)
        if tools and not has_tools and chat.tool_choice in (ToolChoice("auto"), ToolChoice("none")):
            return replace(chat, tools=tools, tool_choice=ToolChoice("none"))
        return chat


def _key(chat: ChatRequest) -> bytes | None:
    """None until the chat has a call."""
    digest = hashlib.sha256()
    for given in chat.messages:
        (message,) = normalized([given])
        calls = message.get("tool_calls")
        digest.update(ascii([message["role"], message["content"], calls]).encode())
        if calls:
            return digest.digest()
    return None
