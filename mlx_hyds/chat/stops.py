"""Ends streamed text at a stop string."""

from collections.abc import Iterable


class Stops:
    """Passes text on up to the first stop string to be complete, holding back what may be one."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.matched: str | None = None
        self._strings = [string for string in strings if string]
        self._held = ""

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched = text[start:end]
            return text[:start]
        start = min((_overlap_start(text, stop) for stop in self._strings), default=len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _overlap_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that is a beginning of `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
