"""The public face of a chat."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from mlx_hyds.chat.markup import Tools
from mlx_hyds.chat.messages import Message
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import InputError
from mlx_hyds.paths import user_path
from mlx_hyds.tools.conversation import storage
from mlx_hyds.tools.conversation.engine import Engine, Progress
from mlx_hyds.tools.conversation.reply import Piece, Reply, ReplyReader


class Conversation:
    """A chat with DeepSeek-V4 or Hy4.

    `messages` and the settings are plain attributes, to be changed at will: each reply rewinds
    the cache to where the prompt first differs from the last one, and prefills the rest.
    """

    def __init__(
        self,
        model: str | Path | Engine,
        *,
        system: str = "",
        tools: Tools = None,
        effort: str | None = None,
        max_tokens: int | None = None,
        **sampling: Any,
    ) -> None:
        self.engine = model if isinstance(model, Engine) else Engine(model)
        if not self.engine.tokenizer.has_chat_template:
            raise InputError(f"{self.engine.folder} has no chat format: use mlx_lm.generate")
        self.system = system
        self.tools = tools
        self.effort = effort  # None is the checkpoint's default, and "none" is no thinking
        self.max_tokens = max_tokens
        self.sampling = Sampling.of_checkpoint(self.engine.folder).changed(**sampling)
        self.messages: list[Message] = []
        self.last_reply = Reply()

    def send(self, text: str | None = None) -> Reply:
        """Adds a user message, if there is one, and returns the reply."""
        for _ in self.stream(text):
            pass
        return self.last_reply

    def stream(
        self, text: str | None = None, on_progress: Progress | None = None
    ) -> Generator[Piece, None, None]:
        """As `send`, piece by piece. If it is left early, what was said so far is kept."""
        asked = [] if text is None else [{"role": "user", "content": text}]
        if not (text.strip() if text is not None else self._awaits_reply()):
            raise InputError("there is nothing to reply to")
        prompt = self.prompt(*asked)
        self.engine.check(prompt, self.sampling)  # so that a refused message is not kept
        self.messages += asked
        reply = self.last_reply = Reply()
        reader = ReplyReader(self.engine.tokenizer, prompt, self.tools)
        texts = self.engine.generate(
            prompt, self.sampling, self.max_tokens, reply.statistics, on_progress
        )
        try:
            with closing(texts):
                for generated in texts:
                    yield from reader.feed(generated)
        finally:
            held_back = reader.finish(reply)
            if reply.statistics.reply_tokens:
                self.messages.append(reply.to_message())
        yield from held_back

    def stop(self) -> None:
        """Ends the running reply at the next token or chunk. Safe from a signal handler."""
        self.engine.stopping = True

    def prompt(self, *further: Message) -> list[int]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return self.engine.tokenizer.apply_chat_template(
            [*system, *self.messages, *further],
            tools=self.tools,
            reasoning_effort=self.effort,
            add_generation_prompt=True,
        )

    def add_tool_result(self, call_id: str, result: str) -> None:
        """Answer each of a reply's `tool_calls` with this, then call `send()`."""
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def retract_reply(self) -> None:
        """Removes the last reply, so that `send()` gives another."""
        if self.messages and not self._awaits_reply():
            self.messages.pop()

    def undo(self) -> str:
        """Removes the last user message and all that followed it, and returns its text."""
        for i in reversed(range(len(self.messages))):
            if self.messages[i]["role"] == "user":
                text = self.messages[i]["content"]
                del self.messages[i:]
                return text
        raise InputError("there is nothing to undo")

    def save(self, path: str | Path) -> None:
        """Writes the conversation as JSON, and its cache beside it."""
        # What was taken back must not reach the disk.
        self.engine.rewind_to(self.prompt() if self.messages else [])
        saved = storage.Saved(**{name: getattr(self, name) for name in storage.FIELDS})
        storage.save(user_path(path), saved, self.engine)

    def resume(self, path: str | Path) -> str | None:
        """Takes up a saved conversation. If its cache cannot be used, returns the reason."""
        path = user_path(path)
        saved = storage.read(path)
        for name in storage.FIELDS:
            setattr(self, name, getattr(saved, name))
        return storage.restore_cache(path, self.engine)

    def _awaits_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] != "assistant"
