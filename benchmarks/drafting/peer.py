"""Runs one of mlx-vlm's drafters on our weights and features, in mlx-vlm's own Python.

Reads FILE, and replaces it with the logits of each draft.
"""

import json
import re
import sys
from types import SimpleNamespace

import mlx.core as mx
from mlx_vlm.speculative.drafters import deepseek_v4_dspark, deepseek_v4_mtp, hy_v4_mtp

RENAMES = {
    deepseek_v4_mtp: [(r"^mtp\.0\.(attn|ffn)", r"decoder.\1"), (r"^mtp\.0\.", "")],
    deepseek_v4_dspark: [(r"^mtp\.2\.markov", "markov"), (r"^mtp\.", "stages.")],
    hy_v4_mtp: [
        (r"^model\.mtp_layers\.0\.", ""),
        (r"^(self_attn|mlp|input_|post_)", r"decoder.\1"),
        (r"^final_layernorm", "norm"),
    ],
}


def build(kind: str, raw: dict, arrays: dict[str, mx.array]):
    if raw["model_type"] == "hy_v4":
        package, text = hy_v4_mtp, raw | raw["rope_parameters"]
    else:
        package = deepseek_v4_mtp if kind == "mtp" else deepseek_v4_dspark
        text = raw | {"compress_ratios": raw["compress_ratios"][: raw["num_hidden_layers"]]}
    settings = {"text_config": text}
    if kind == "dspark":
        settings |= {
            "n_mtp_layers": 3,
            "target_layer_ids": raw["dspark_target_layer_ids"],
            "mask_token_id": raw["dspark_noise_token_id"],
            "markov_rank": raw["dspark_markov_rank"],
        }
    drafter, weights = package.Model(package.ModelConfig.from_dict(settings)), {}
    for name, value in arrays.items():
        if "mtp" in name and "confidence_head" not in name:
            for ours, theirs in RENAMES[package]:
                name = re.sub(ours, theirs, name)
            weights[name] = value
    drafter.load_weights(list((drafter.sanitize(weights) if kind == "mtp" else weights).items()))
    return drafter.eval()


def main(file: str) -> None:
    # Its compiled indexer keeps the first call's pivot as the context grows. That picks wrong keys
    # on the CPU only, since Metal partitions by sorting.
    mx.disable_compile()
    arrays, metadata = mx.load(file, return_metadata=True)
    kind, raw, tokens, drafts = json.loads(metadata["case"])
    drafter, features, seen = build(kind, raw, arrays), arrays["features"], []

    def forced(logits: mx.array) -> mx.array:
        seen.append(logits.flatten())
        return mx.array([[drafts[len(seen) - 1]]])

    cache = drafter.reset(
        SimpleNamespace(
            embed_tokens=arrays["model.embed_tokens.weight"].__getitem__,
            lm_head=lambda hidden: hidden @ arrays["lm_head.weight"].T,
            args=SimpleNamespace(**raw | vars(drafter.args)),
        )
    )
    if kind == "mtp":
        drafter.prefill_from_target_hidden(mx.array([tokens[:-1]]), features, tokens[-1], forced)
        drafter.set_shared_kv({}, len(tokens) - 1)
    drafter.draft_block(tokens[-1], features, cache, len(drafts) + 1, forced)
    mx.eval(logits := mx.stack(seen))
    mx.save_safetensors(file, {"logits": logits})


if __name__ == "__main__":
    main(*sys.argv[1:])
