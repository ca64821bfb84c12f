"""Our drafters' logits beside mlx-vlm's, on small random models in float32.

Each known difference is removed in turn, to show that there is no other.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten

from devtools.drafting import draft_logits, prefilled
from devtools.tiny import CONFIGS, random_tokens, relative_error, tiny_model

DRAFTS = 5
NO_CLAMP = {"swiglu_limit": None}
# The model, the drafter, tokens of context, our config's changes, and whether to reorder indexers.
CASES = {
    "DeepSeek MTP": ("deepseek_v4", "mtp", 45, {}, False),
    "DSpark, context within the window": ("deepseek_v4", "dspark", 8, {}, False),
    "DSpark, past the window": ("deepseek_v4", "dspark", 45, {}, False),
    "the same, with our window lifted": (
        "deepseek_v4",
        "dspark",
        45,
        {"sliding_window": 45},
        False,
    ),
    "Hy4 MTP": ("hy_v4", "mtp", 45, {}, False),
    "the same, with our clamp lifted": ("hy_v4", "mtp", 45, NO_CLAMP, False),
    "and its indexer's rotated channels first": ("hy_v4", "mtp", 45, NO_CLAMP, True),
}


def rotated_first(name: str, value: mx.array, raw: dict) -> mx.array:
    if not any(f"indexer.{module}." in name for module in ("wq_b", "wk", "k_norm")):
        return value
    heads = mx.unflatten(value, 0, (-1, raw["index_head_dim"]))
    return mx.roll(heads, raw["qk_rope_head_dim"], axis=1).flatten(0, 1)


def difference(
    python: str, model_type: str, kind: str, context: int, changes: dict, reorder: bool
) -> float:
    model, raw = tiny_model(model_type, drafter=kind, **changes), CONFIGS[model_type]
    text = random_tokens(context + 1 + DRAFTS)[0].tolist()
    tokens, drafts = text[:-DRAFTS], text[-DRAFTS:]
    ours = draft_logits(model, prefilled(model, tokens[:-1]), tokens[-1], drafts)
    arrays = {
        name: rotated_first(name, value, raw) if reorder else value
        for name, value in tree_flatten(model.parameters())
    }
    arrays["features"] = model.drafter.read(mx.array([tokens[:-1]]))
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "case.safetensors"))
        mx.save_safetensors(file, arrays, {"case": json.dumps([kind, raw, tokens, drafts])})
        subprocess.run([python, Path(__file__).with_name("peer.py"), file], check=True)
        return relative_error(mx.load(file)["logits"], ours)


def rows(python: str) -> Iterator[list[str]]:
    yield ["Drafter", "Largest difference, over the largest logit"]
    for name, case in CASES.items():
        yield [name, f"{difference(python, *case):.0e}"]
