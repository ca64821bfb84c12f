"""Counts one engine on one checkpoint, in that engine's own Python, and prints JSON."""

import json
import sys
from pathlib import Path

from devtools.graphcount import Session, as_on_a_gpu
from devtools.graphcount.session import TOKENS
from devtools.graphcount.sizes import measure_sizes
from devtools.graphcount.traffic import measure_traffic

from .engines import OURS, PEERS


class Peer:
    def __init__(self, name: str, folder: Path) -> None:
        self.model, self.forward = PEERS[name](folder)

    def at(self, context: int, batch: int) -> Session:
        cache = self.model.make_cache()
        session = Session(lambda ids: self.forward(ids, cache), self.model, cache)
        for length in (context, 1, 1, 1, 1):
            session.advance(batch, length)
        return session


def count_step(session: Session, batch: int, length: int) -> dict:
    decoding = length == 1
    launches = session.launches_per_token(batch) if decoding else session.launches(batch, length)
    tapes = [session.tape(batch, length) for _ in range(TOKENS if decoding else 1)]
    sizes = [measure_sizes(tape) for tape in tapes]
    result = {
        "launches": launches.total,
        "chain": launches.chain,
        "by_name": dict(launches.by_name.most_common()),
        "largest_array": max(size.largest_array for size in sizes),
        "peak_scratch": max(size.peak_scratch for size in sizes),
    }
    # How many experts a batch or a chunk reads depends on the text.
    if decoding and batch == 1:
        traffic = [launch for tape in tapes for launch in measure_traffic(tape)]
        result |= {
            "weight_bytes": sum(launch.weight for launch in traffic) / TOKENS,
            "cache_bytes": sum(launch.cache for launch in traffic) / TOKENS,
        }
    return result


def open_engine(name: str, folder: str):
    """Call this inside `as_on_a_gpu()`."""
    if name != OURS:
        return Peer(name, Path(folder))
    from devtools.graphcount.ours import Ours

    return Ours(Path(folder))


def main(name: str, folder: str, steps: str) -> None:
    with as_on_a_gpu():
        engine = open_engine(name, folder)
        results = [
            {"context": context, "batch": batch, "length": length}
            | count_step(engine.at(context, batch), batch, length)
            for context, batch, length in json.loads(steps)
        ]
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
