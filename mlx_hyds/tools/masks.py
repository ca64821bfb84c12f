"""Pictures of the keys that each query sees, one for each kind of layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

import mlx.core as mx
import numpy as np

from mlx_hyds.models import architecture_of, build, read_config
from mlx_hyds.models.deepseek_v4.compressor import Compressor
from mlx_hyds.models.network import Network
from mlx_hyds.tools.inspection import Layer, inspect

# What a cell can show, in the order in which they cover each other: glyph, colour, meaning.
FUTURE, UNSEEN, POOLED, TOKEN = range(4)
STYLES = [
    (" ", "none", ""),
    ("·", "#e4e7ec", "not seen"),
    ("▒", "#f0a030", "pooled into a compressed entry"),
    ("█", "#2458c8", "the token itself"),
]
MAX_CELLS = 64
SMALL = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 2, "q_lora_rank": 32}
SMALL |= {"n_routed_experts": 8, "moe_intermediate_size": 32, "index_n_heads": 16}
SCALED_DOWN = [
    SMALL
    | {"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128]}
    | {"sliding_window": 6, "compress_rate_hca": 12, "index_topk": 2, "o_lora_rank": 32},
    SMALL
    | {"model_type": "hy_v4", "num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
    | {"index_topk": 8, "intermediate_size": 32},
]


@dataclass
class Picture:
    title: str
    cells: np.ndarray  # [queries, keys], indices into STYLES


def scaled_down(length: int) -> list[Picture]:
    """Both architectures with random weights, and windows and top-k that fit on a page."""
    mx.random.seed(0)
    tokens = mx.random.randint(0, 256, (1, length))
    return [one for raw in SCALED_DOWN for one in pictures(build(read_config(raw)), tokens)]


def pictures(model: Network, tokens: mx.array) -> Iterator[Picture]:
    """The first layer of each kind, for `tokens` [1, L]."""
    kinds = set()
    for number, layer in enumerate(inspect(model, tokens).layers):
        attention = model.model.layers[number][architecture_of(model.config).names.attention]
        if (kind := type(attention).__name__) not in kinds:
            kinds.add(kind)
            title = f"{model.config.model_type}, layer {number}: {kind}"
            yield Picture(title, _cells(layer, attention.get("compressor")))


def _cells(layer: Layer, compressor: Compressor | None) -> np.ndarray:
    """Long texts are drawn several tokens to a cell, which shows the best view of any of them."""
    keys = np.array(layer.keys[0])
    length = len(keys)
    per_cell = -(-length // MAX_CELLS)
    side = -(-length // per_cell)
    cells = np.tril(np.full((side, side), UNSEEN))
    queries, slots = np.nonzero(keys >= 0)
    keys = keys[queries, slots]
    pooled = keys >= length
    if compressor is not None:
        for offset in range(-compressor.overlap, compressor.ratio):
            tokens = np.maximum((keys[pooled] - length) * compressor.ratio + offset, 0)
            cells[queries[pooled] // per_cell, tokens // per_cell] = POOLED
    cells[queries[~pooled] // per_cell, keys[~pooled] // per_cell] = TOKEN
    return cells


def as_text(drawn: list[Picture]) -> str:
    lines = []
    for picture in drawn:
        rows = ("".join(STYLES[cell][0] for cell in row).rstrip() for row in picture.cells)
        lines += [picture.title, *rows, ""]
    legend = "   ".join(f"{glyph} {meaning}" for glyph, _, meaning in STYLES[:0:-1])
    return "\n".join([*lines, "Queries run down, and keys across.", legend])


def as_svg(drawn: list[Picture]) -> str:
    side, pitch, across = 288, 320, min(len(drawn), 3)
    width, height = max(across, 2) * pitch, -(-len(drawn) // across) * (pitch + 10) + 40
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for number, picture in enumerate(drawn):
        x, y = 16 + number % across * pitch, 30 + number // across * (pitch + 10)
        parts.append(f'<text x="{x}" y="{y - 8}">{escape(picture.title)}</text>')
        parts.append(f'<g transform="translate({x} {y}) scale({side / len(picture.cells):.3f})">')
        for style in (UNSEEN, POOLED, TOKEN):
            squares = np.argwhere(picture.cells == style)
            path = "".join(f"M{key} {query}h.9v.9h-.9z" for query, key in squares)
            parts.append(f'<path fill="{STYLES[style][1]}" d="{path}"/>')
        parts.append("</g>")
    for x, (_, colour, meaning) in zip((16, 150, 380), STYLES[:0:-1], strict=True):
        parts.append(f'<rect x="{x}" y="{height - 30}" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 18}" y="{height - 20}">{meaning}</text>')
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
