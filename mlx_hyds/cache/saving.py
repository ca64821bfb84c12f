"""A cache as a JSON header followed by arrays, which is a form that mlx-lm can save."""

import json
from typing import Any

import mlx.core as mx

from mlx_hyds.cache.buffers import Packing, buffer_of, cropped, kind_of
from mlx_hyds.cache.cache import Cache, Row, Signature
from mlx_hyds.cache.step import Store
from mlx_hyds.errors import InputError

# Version 2 has the layout of 1, with an identity as its owner. Version 3 adds signatures.
FORMAT_VERSION = 3
# The header's names for a `Row`'s fields.
_ROW_FIELDS = {
    "computed": "computed",
    "owed": "pending",
    "floor": "min_rewind",
    "replayable": "recomputable",
}


def flatten(cache: Cache) -> list[Any]:
    store, longest = cache.store, cache.offset
    header: dict[str, Any] = {
        "version": 2,  # its header comes back byte for byte, as a conversation's checksum needs
        "owner": cache.owner,
        "snapshot_interval": store.snapshot_interval,
        "packing": store.packing,
        "rows": [
            {key: getattr(row, name) for key, name in _ROW_FIELDS.items()} for row in cache.rows
        ],
        "buffers": {name: kind_of(buffer) for name, buffer in store.buffers.items()},
    }
    if cache.signatures:
        header |= {"version": FORMAT_VERSION, "signatures": cache.signatures}
    arrays = [part for buffer in store.buffers.values() for part in cropped(buffer, longest).parts]
    return [json.dumps(header), *arrays]


def restore(cache: Cache, state: list[Any]) -> None:
    header, arrays = json.loads(state[0]), iter(state[1:])
    if header["version"] not in (1, 2, FORMAT_VERSION):
        raise InputError(
            f"this prompt cache has format {header['version']}; upgrade mlx_hyds to read it"
        )
    packing = Packing(*header["packing"]) if header["packing"] else None
    store = Store(header["snapshot_interval"], packing=packing)
    for name, kind in header["buffers"].items():
        packed = packing is not None and kind is not None and kind[-1]
        parts = [mx.array(next(arrays)) for _ in range(3 if packed else 1)]
        store.buffers[name] = buffer_of(kind, parts, packing)
    cache.store, cache.owner, cache.lookahead = store, header["owner"], None
    cache.signatures = tuple(Signature(*each) for each in header.get("signatures", ()))
    cache.rows = [
        Row(**{name: row[key] for key, name in _ROW_FIELDS.items()}) for row in header["rows"]
    ]
    mx.eval(cache.arrays())  # the file may be replaced, and the next call be on another thread
