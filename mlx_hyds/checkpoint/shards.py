"""Which of a checkpoint's files hold its tensors.

The index decides. An upload may keep the release's shards as they are, and send the tensors that
it has changed to an extra shard, of any name. The copies in the release's are then *superseded*.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mlx_hyds.checkpoint.files import Files, LocalFiles
from mlx_hyds.checkpoint.foreign import refuse_foreign_files, refuse_foreign_tensors
from mlx_hyds.checkpoint.header import INDEX, Tensor, read_header, shard_name
from mlx_hyds.errors import InputError

_USUAL_NAME = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


class Shards(NamedTuple):
    files: list[str]
    tensors: dict[str, Tensor]  # the copy of each that counts
    superseded: set[str]  # the names of those with a copy that does not


def shard_files(files: Files) -> list[str]:
    """The shards that a checkpoint should have. None is opened, and some may be absent."""
    return _expected(files, _read_index(files))


def shard_bytes(folder: Path) -> int:
    """The size of a local checkpoint's shards, all together."""
    return sum((folder / shard).stat().st_size for shard in shard_files(LocalFiles(folder)))


def read_shards(files: Files, *, whole: bool = True, map: Callable = map) -> Shards:
    """Finds every tensor by the shards' headers. Unless `whole`, absent shards are passed over."""
    index = _read_index(files)
    expected = _expected(files, index)
    present = [shard for shard in expected if files.exists(shard)]
    if whole and not expected:
        refuse_foreign_files(files)
        raise InputError(f"{files.name} holds no model*.safetensors file")
    if whole and (absent := set(expected).difference(present)):
        named = f", though {INDEX} names it" if index else ""
        raise InputError(f"{files.describe(min(absent))} is missing{named}")

    headers = dict(zip(present, map(partial(read_header, files), present), strict=True))
    for name, shard in index.items():
        if shard in headers and name not in headers[shard]:
            holder = next((other for other in headers if name in headers[other]), "none")
            raise InputError(
                f"{files.describe(INDEX)} puts {name!r} in {shard}, but it is in {holder}: "
                "correct the index, or delete it"
            )
    shards = Shards(present, {}, set())
    for shard, header in headers.items():
        for name, tensor in header.items():
            # Scales that the index leaves out go with the weight beside them.
            weight = f"{name.rpartition('.')[0]}.weight"
            decider = weight if name not in index and weight in header else name
            if index.get(decider, shard) != shard:
                shards.superseded.add(name)
            elif (first := shards.tensors.setdefault(name, tensor)) is not tensor:
                raise InputError(
                    f"tensor {name!r} is in both {first.file} and {shard}, "
                    "and no index says which to take"
                )
    refuse_foreign_tensors(files.name, shards.tensors.keys() - index.keys())
    return shards


def _read_index(files: Files) -> dict[str, str]:
    """Each tensor's shard. Empty if there is no index, or only one that describes other shards."""
    if (index := files.read_json(INDEX)) is None:
        return {}
    shards, where = index.get("weight_map"), files.describe(INDEX)
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise InputError(f"{where} has no weight_map from tensors to files")
    named = set(shards.values())
    for shard in named:
        inside = "\\" not in shard and {"", ".", ".."}.isdisjoint(shard.split("/"))
        if not (inside and shard.endswith(".safetensors") and shard.isprintable()):
            raise InputError(f"{where} names {shard!r}, which is not a shard inside its folder")
    # Some converters copy their source's index over their own.
    all_gone = all(_USUAL_NAME.fullmatch(shard) and not files.exists(shard) for shard in named)
    if all_gone and any(map(_USUAL_NAME.fullmatch, files.listing())):
        return {}
    refuse_foreign_tensors(files.name, shards)
    return shards


def _expected(files: Files, index: dict[str, str]) -> list[str]:
    """Without an index, these are mlx-lm's pick, and any shards that their names imply."""
    if index:
        return sorted(set(index.values()))
    shards = {file for file in files.listing() if re.fullmatch(r"model.*\.safetensors", file)}
    if numbered := re.fullmatch(r"model-00001-of-(\d{5})\.safetensors", min(shards, default="")):
        shards |= {shard_name(i, int(numbered[1])) for i in range(int(numbered[1]))}
    return sorted(shards)
