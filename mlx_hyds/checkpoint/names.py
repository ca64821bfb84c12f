"""How one model's tensors are spelled in the checkpoints that exist."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

Renames = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class NameTable:
    """Maps every known spelling of a model's tensor names to ours, and ours to the release's.

    Renames replace literal text, in order; `^` and `$` stand for the ends of the name.
    """

    released: Renames  # from the release's spelling to ours; backwards it writes a release
    aliases: Renames  # from any other spelling to one of those two
    drafters: Mapping[str, str]  # the kind of drafter that each prefix of our names gives away
    drafter_prefix: str  # of our names for the drafter's tensors
    attention: str  # our name for a block's attention module
    float32: tuple[str, ...]  # the last parts of our names for what must never be narrowed
    spare: str  # pattern: our names for tensors that a checkpoint may hold and text does not need
    grouped: tuple[str, ...] = ()  # modules [G, N, K] that may be stored flat, or group by group

    def ours(self, name: str) -> str:
        return _rename(name, self.aliases + self.released)

    def as_released(self, name: str) -> str:
        return _rename(name, ((ours, theirs) for theirs, ours in reversed(self.released)))

    def drafter_kind(self, names: Iterable[str]) -> str | None:
        """The drafter that these tensors hold. A config may announce another, or an absent one."""
        module = self.drafter_prefix.strip(".").rpartition(".")[2]  # which every spelling has
        drafter = [self.ours(name) for name in names if module in name]
        for prefix, kind in self.drafters.items():
            if any(name.startswith(prefix) for name in drafter):
                return kind
        return None

    def is_spare(self, name: str) -> bool:
        return re.fullmatch(self.spare, name) is not None


def _rename(name: str, renames: Iterable[tuple[str, str]]) -> str:
    name = f"^{name}$"
    for old, new in renames:
        if old in name:
            name = name.replace(old, new)
    return name[1:-1]
