"""KL of a trained mixture of experts in our formats and in llama.cpp's, at the same size.

    python -m benchmarks.low_bits --ggml PREFIX/lib/libggml-base.so --cache FOLDER

Our converter's code and `ggml_quantize_chunk` round the experts of all layers, and torch runs the
model in float32. The text is from Debian's `fortunes` and `debian-reference-zh-cn`, and from NumPy.
On Linux, preload OpenBLAS: MLX's own BLAS is very slow.
"""

import argparse
import ctypes
import gzip
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from benchmarks.low_bits.granite import PASSAGE, Granite, Rounded
from benchmarks.low_bits.ours import fitted, round_dense, round_trellis
from benchmarks.low_bits.peers import round_as_peer
from mlx_hyds.converter.calibrate.default_text import default_passages

CALIBRATION_PASSAGES = 8
PASSAGES_OF_A_KIND = 11
PEERS = ("iq2_xxs", "q2_K", "iq3_xxs", "affine")


class Row(NamedTuple):
    """A peer and our experts at its size. Each KL is [passages, kinds of text]."""

    their_bits: float
    theirs: np.ndarray
    our_bits: float
    ours: np.ndarray
    attention_bits: int
    head_bits: int
    with_dense: np.ndarray


def held_out_texts():
    manual = Path("/usr/share/debian-reference/debian-reference.zh-cn.txt.gz")
    lines = gzip.decompress(manual.read_bytes()).decode().splitlines()
    chinese = [x.strip() for x in lines if len(re.findall("[一-鿿]", x)) > len(x) / 2]
    return {
        "prose": Path("/usr/share/games/fortunes/literature").read_text().replace("\n%\n", "\n\n"),
        "code": Path(np.__file__).with_name("f2py").joinpath("symbolic.py").read_text(),
        "Chinese": "\n".join(chinese),
    }


class Bench:
    """Rounds and scores models, and keeps every step in the folder `cache`."""

    def __init__(self, cache, ggml, texts):
        self.cache, self.ggml, self.granite = cache, ggml, Granite()
        encode = self.granite.encode
        self.calibration = default_passages(encode, "deepseek_v4", CALIBRATION_PASSAGES, PASSAGE)
        kinds = [encode.passages(encode(text), PASSAGE)[:PASSAGES_OF_A_KIND] for text in texts]
        self.held_out = list(itertools.chain.from_iterable(zip(*kinds, strict=True)))
        self.source = self._kept("source", lambda: self.granite.run(self.held_out, lambda _: {}))

    def against(self, peer):
        granite, text = self.granite, self.calibration
        theirs = self._rounded(peer, round_as_peer(granite, text, peer, self.ggml))
        recipe, formats = fitted(granite, sum(each.nbytes for each in _matrices(theirs)))
        bits, head_bits = map(recipe.bits_of, ("attention", "head"))
        ours = self._rounded(f"trellis-{peer}", round_trellis(granite, text, formats))
        *attention, head = self._rounded(
            f"dense-{bits}", round_dense(granite, text, bits, head_bits)
        )
        both = [a | b for a, b in zip(ours, attention, strict=True)]
        return Row(
            *(_bits(theirs), self._kl(peer, theirs)),
            *(_bits(ours), self._kl(f"trellis-{peer}", ours)),
            *(bits, head_bits, self._kl(f"trellis-{peer}-dense-{bits}", both, head["head"])),
        )

    def _rounded(self, name, layers):
        """What the generator `layers` gives, mapped from files: a model's experts take 5 GB."""

        def save_all():
            return len([self._save(f"{name}-{n}", layer) for n, layer in enumerate(layers)])

        return [self._load(f"{name}-{n}") for n in range(self._kept(f"count-{name}", save_all))]

    def _kl(self, name, layers, head=None):
        def score():
            hidden = self.granite.run(self.held_out, layers.__getitem__)
            return self.granite.kl(self.source, hidden, head)

        return np.reshape(self._kept(f"kl-{name}", score), (PASSAGES_OF_A_KIND, -1))

    def _kept(self, name, make):
        if not (self.cache / f"{name}.pt").exists():
            self._save(name, make())
        return self._load(name)

    def _save(self, name, value):
        self.cache.mkdir(parents=True, exist_ok=True)
        torch.save(value, part := self.cache / f"{name}.part")
        part.replace(self.cache / f"{name}.pt")

    def _load(self, name):
        with torch.serialization.safe_globals([Rounded]):
            return torch.load(self.cache / f"{name}.pt", mmap=True)


def _matrices(layers):
    return [each for layer in layers for each in layer.values()]


def _bits(layers):
    matrices = _matrices(layers)
    return 8 * sum(each.nbytes for each in matrices) / sum(each.values.numel() for each in matrices)


def ratio(ours, theirs):
    """The ratio of two sums over passages [passages, kinds], and its standard error."""
    value = ours.sum() / theirs.sum()
    return value, standard_error(ours - value * theirs) / theirs.mean()


def standard_error(kl):
    """Of the mean over [passages, kinds], where each kind of text has a fixed share."""
    return np.sqrt(kl.var(0, ddof=1).mean() / kl.size)


def report(rows, kinds):
    title = f"{PASSAGES_OF_A_KIND * len(kinds) * PASSAGE:,} tokens"
    experts = Table(
        "Peer", "Bits", "KL", "Our bits", "Our KL", "Ratio", "Median", *kinds, title=title
    )
    dense = Table("Our bits", "Attention", "Head", "KL", "Over the experts' alone", "Median")

    def mean(kl):
        return f"{kl.mean():.4f} ± {standard_error(kl):.4f}"

    def compared(ours, theirs):
        value, error = ratio(ours, theirs)
        return f"{value:.3f} ± {error:.3f}", f"{np.median(ours / theirs):.3f}"

    for peer, row in rows.items():
        size = f"{row.our_bits:.3f}"
        cells = peer, f"{row.their_bits:.3f}", mean(row.theirs), size, mean(row.ours)
        by_kind = (f"{x:.2f}" for x in row.ours.sum(0) / row.theirs.sum(0))
        experts.add_row(*cells, *compared(row.ours, row.theirs), *by_kind)
        cells = size, str(row.attention_bits), str(row.head_bits), mean(row.with_dense)
        dense.add_row(*cells, *compared(row.with_dense, row.ours))
    Console(width=140).print(experts, dense)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ggml", type=ctypes.CDLL, required=True, help="libggml-base")
    parser.add_argument("--cache", type=Path, required=True, help="40 GB; empty it if code changes")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options, texts = parser.parse_args(), held_out_texts()
    bench = Bench(options.cache, options.ggml, texts.values())
    report({peer: bench.against(peer) for peer in options.peers}, texts)


if __name__ == "__main__":
    main()
