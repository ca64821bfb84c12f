"""How many of the indexer's chosen keys change with int8, and with the releases' own rounding.

It takes random vectors at Flash's sizes, and the trained indexers of the sample models.
"""

from collections.abc import Iterator
from statistics import fmean

import mlx.core as mx

from devtools.attention.choices import changed_shares, with_outliers
from devtools.attention.layers import index_arguments
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.dispatch import recording
from mlx_hyds.tools.conversation import Engine
from mlx_hyds.tools.demo import SAMPLES, TITLES
from training.dialogues import NAMES, STORY

TOKENS = 256


def cases() -> Iterator[tuple[str, list[tuple], int]]:
    """A name, the arguments of calls of `index_scores`, and how many keys they choose."""
    gaussian = index_arguments(64, 128, 32, mx.bfloat16, [[65536] * 16], 65536)
    yield "Gaussian, 512 of 65,536 keys", [gaussian], 512
    yield "the same with outliers", [with_outliers(*gaussian)], 512
    for name in TITLES:
        engine = Engine(SAMPLES / name)
        tokens = engine.tokenizer.encode(" ".join(map(STORY.format, NAMES)))[:TOKENS]
        with recording() as calls:
            engine.model(mx.array([tokens]))
        k = engine.model.config.index_topk
        yield f"{name}, {k} keys", [call.args for call in calls if call.op is index_scores], k


def main() -> None:
    for case, calls, k in cases():
        shares = [changed_shares(arguments, k) for arguments in calls]
        means = (f"{name} {fmean(each[name] for each in shares):.1%}" for name in shares[0])
        print(f"{case}: {', '.join(means)}")


if __name__ == "__main__":
    main()
