"""Prints the counts of `counts.py`."""

from mlx_hyds.tables import render_table

from .counts import MODELS, attention_share, decode_bytes, flops_ratio, indexer_share, sharing

loaded = {model: decode_bytes(model) for model in MODELS}
rows = [
    ["", *MODELS],
    *(
        [f"GB loaded for a token at 8K: {what}", *(f"{loaded[m][what] / 1e9:.2f}" for m in MODELS)]
        for what in ("keys", "everything")
    ),
    ["Matrix share, attention", *(f"{attention_share(m):.1%}" for m in MODELS)],
    ["Matrix share, indexer", *(f"{indexer_share(m):.1%}" for m in MODELS)],
    *(
        [f"FLOPs issued over needed, {k}K", *(f"{flops_ratio(m, k * 1024):.3f}" for m in MODELS)]
        for k in (2, 32, 256)
    ),
]
print(render_table(rows))
one, two = sharing(1), sharing(2)
print(render_table([["HCA", "1 query", "2 queries"], *([x, one[x], two[x]] for x in one)]))
