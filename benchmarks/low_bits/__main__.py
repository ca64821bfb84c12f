"""KL of a trained mixture of experts in our formats and in llama.cpp's, at the same size.

    python -m benchmarks.low_bits --ggml PREFIX/lib/libggml-base.so --texts FOLDER --cache FOLDER

Our converter's code and `ggml_quantize_chunk` round the experts of all layers, and torch runs the
model in float32. On Linux, preload OpenBLAS: MLX's own BLAS is very slow.
"""

import argparse
import ctypes
import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import mlx_hyds
from benchmarks.low_bits import granite, ours, peers
from benchmarks.low_bits.texts import ABSENT, CODE_AND_AGENT, excerpts, scored_texts

PASSAGES_OF_A_KIND, PASSAGE = 6, 157
SCORED_CHARACTERS = 60_000  # of each text, from which the passages are drawn
BITS = {"iq2_xxs": 2, "iq3_xxs": 3}  # ours, against each peer
OUR_CODE = [Path(ours.__file__), *sorted(Path(mlx_hyds.__file__).parent.rglob("*.py"))]


class Bench:
    """Rounds and scores models. Results stay in `cache` until their code or their text changes."""

    def __init__(self, cache, texts, first):
        self.cache, self.granite, self.first = cache, granite.Granite(), first
        kinds = (self.granite.encode(text[:SCORED_CHARACTERS]) for text in texts)
        self.passages = [p for ids in kinds for p in excerpts(ids, PASSAGES_OF_A_KIND, PASSAGE)]
        self.calibration = ours.calibration_text(self.granite)
        self.hidden = self._kept("hidden", [], lambda: self.granite.before(first, self.passages))
        unrounded = [{}] * (self.granite.layers - first)
        self.source = self._kept("source", [], lambda: self._run(unrounded))

    def score(self, name, code, layers):
        """The bits for each weight of the generator `layers`, and its KL [kinds, passages]."""
        sizes = []

        def counted():
            for layer in layers:
                sizes.extend((8 * each.nbytes, each.values.numel()) for each in layer.values())
                yield layer

        def run():
            kl = self.granite.kl(self.source, self._run(counted()))
            return float(np.divide(*np.sum(sizes, 0))), kl

        bits, kl = self._kept(name, code, run)
        return bits, np.reshape(kl, (-1, PASSAGES_OF_A_KIND))

    def _run(self, layers):
        return self.granite.run(self.first, self.hidden, layers)

    def _kept(self, name, code, make):
        key = hashlib.sha256(json.dumps([self.first, self.passages, self.calibration]).encode())
        for file in (Path(granite.__file__), *code):
            key.update(file.read_bytes())
        if not (path := self.cache / f"{name}-{key.hexdigest()[:16]}.pt").exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            torch.save(make(), part := path.with_suffix(".part"))
            part.replace(path)
        return torch.load(path)


def standard_error(kl):
    """Of the mean over [kinds, passages], where each kind of text has a fixed share."""
    return np.sqrt(kl.var(1, ddof=1).mean() / kl.size)


def ratio(new, old):
    """The ratio of two means over the same [kinds, passages], and its standard error."""
    value = new.sum() / old.sum()
    return value, standard_error(new - value * old) / old.mean()


def report(title, kinds, our_kl, their_kl):
    groups = {kind: [kind] for kind in kinds}
    groups |= {"code and agent": CODE_AND_AGENT, "not calibrated on": ABSENT, "all": kinds}
    table = Table("Text", "Their KL", "Our KL", "Ratio", title=title)
    for name, members in groups.items():
        rows = [kinds.index(kind) for kind in members]
        new, old = our_kl[rows], their_kl[rows]
        cells = (
            (old.mean(), standard_error(old)),
            (new.mean(), standard_error(new)),
            ratio(new, old),
        )
        table.add_row(name, *(f"{value:.3f} ± {error:.3f}" for value, error in cells))
    Console().print(table)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ggml", type=Path, required=True, help="libggml-base")
    parser.add_argument("--texts", type=Path, required=True, help="the unpacked packages")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--peers", nargs="+", choices=BITS, default=BITS)
    parser.add_argument("--first", type=int, default=0, help="the first layer that is rounded")
    options = parser.parse_args()
    texts, ggml = scored_texts(options.texts), ctypes.CDLL(options.ggml)
    bench = Bench(options.cache, texts.values(), options.first)
    given = bench.granite, bench.calibration, bench.first
    for peer in options.peers:
        code, bits = [Path(peers.__file__), options.ggml], BITS[peer]
        their_bits, their_kl = bench.score(peer, code, peers.round_as_peer(*given, peer, ggml))
        our_bits, our_kl = bench.score(f"trellis{bits}", OUR_CODE, ours.round_trellis(*given, bits))
        title = f"{peer} in {their_bits:.3f} bits, and ours in {our_bits:.3f}"
        report(title, list(texts), our_kl, their_kl)


if __name__ == "__main__":
    main()
