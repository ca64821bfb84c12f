"""The items of recent responses, to which a later request may refer by id."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from mlx_hyds.errors import InputError

MAX_BYTES = 64 * 2**20
_OVERHEAD = 256  # bytes that Python needs for an entry, beside its text


class ItemStore:
    """Keeps items in memory only, and lets the least recently used go. Safe from any thread."""

    def __init__(self, limit: int = MAX_BYTES) -> None:
        self._items: OrderedDict[str, str] = OrderedDict()  # as JSON in ASCII
        self._limit, self._size = limit, 0
        self._lock = threading.Lock()

    def add(self, item: dict[str, Any]) -> None:
        text = json.dumps(item)
        with self._lock:
            self._items[item["id"]] = text
            self._size += len(text) + _OVERHEAD
            while self._size > self._limit:
                self._size -= len(self._items.popitem(last=False)[1]) + _OVERHEAD

    def find(self, ids: Iterable[str]) -> list[dict[str, Any]]:
        """The items with these ids. Raises if one is gone, or if repeats would exceed the limit."""
        texts = []
        with self._lock:
            for item_id in ids:
                if item_id not in self._items:
                    raise InputError(
                        f"the item_reference {item_id:.80} names no item that is still stored: "
                        "send the items whole, with store: false"
                    )
                self._items.move_to_end(item_id)
                texts.append(self._items[item_id])
        if sum(map(len, texts)) > self._limit:
            raise InputError(f"the items that input refers to have over {self._limit:,} bytes")
        return list(map(json.loads, texts))
