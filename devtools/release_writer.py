"""Write a model the way its makers release it, for sample checkpoints and tests."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import mlx.core as mx

from mlx_hyds.checkpoint.files import encode_json
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.checkpoint.header import INDEX, LABELS, Tensor, lay_out_shard, make_index, shard_name
from mlx_hyds.checkpoint.weights import BLOCK
from mlx_hyds.models import architecture_named

LAYOUTS = {
    "deepseek_v4": ("fp4", "base"),
    "hy_v4": ("mxfp8", "bf16"),
    "hy_v4_vl": ("block-fp8", "bf16"),
}
# Patterns of our names for what the FP8 releases quantize, and for what releases hold in float32.
QUANTIZED = {
    "deepseek_v4": (
        r".*\.(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|indexer\.wq_b|(gate|up|down|e|h|main)_proj)\.weight"
    ),
    "hy_v4": r".*\.((q_a|q_b|kv_b|o|gate|up|down|gate_up)_proj|\w+_mqa|wq_b|wk)\.weight",
    "hy_v4_vl": r"model\.layers\.[1-9]\d*\..*(o_proj|linear_gate|switch_mlp\..*)\.weight",
}
_HY4_FLOAT32 = r"model\.(hc_head|layers)\..*(hc_\w+|learnable_sink_param|correction_bias)"
_FLOAT32 = {
    "deepseek_v4": r".*(_hc\.\w+|hc_head\.\w+|attn_sink|\.ape|correction_bias)",
    "hy_v4": _HY4_FLOAT32,
    "hy_v4_vl": _HY4_FLOAT32,
}
_PER_EXPERT = ("fp4", "base", "block-fp8")  # the others stack a layer's experts
MAX_FP8 = 448
_BLOCK_FP8 = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "scale_fmt": "ue8m0",
    "weight_block_size": [BLOCK, BLOCK],
}
_MODELOPT = {"quant_method": "modelopt", "quantization": {"quant_algo": "MXFP8"}}
_CONFIG_KEYS: dict[str, dict] = {
    "fp4": {"expert_dtype": "fp4", "quantization_config": _BLOCK_FP8},
    "base": {"expert_dtype": "fp8", "quantization_config": _BLOCK_FP8},
    "mxfp8": {"quantization_config": _MODELOPT},
    "block-fp8": {"quantization_config": {k: v for k, v in _BLOCK_FP8.items() if k != "scale_fmt"}},
    "bf16": {},
}

Labelled = tuple[str, mx.array]  # MLX has no 8-bit float types, so the header's label goes along


def write_release(
    folder: str | Path,
    config: dict,
    weights: Mapping[str, mx.array],
    layout: str | None = None,
    *,
    hollow: bool = False,
) -> Path:
    """Write config.json, shards and index from a model's unquantized parameters.

    The layout is one of `LAYOUTS`, by default the model's first. A matrix whose width is no
    multiple of 32 stays bfloat16. `hollow` leaves every tensor a hole in a sparse file.
    """
    layout = layout or LAYOUTS[config["model_type"]][0]
    if layout not in LAYOUTS[config["model_type"]]:
        raise ValueError(f"{config['model_type']} was not released as {layout}")
    shards: dict[str, dict[str, Labelled]] = {}
    for name, tensor in _released(config["model_type"], weights, layout):
        shards.setdefault(_shard_key(name, layout), {})[name] = tensor
    write_shards(Path(folder), list(shards.values()), hollow=hollow)
    Path(folder, "config.json").write_bytes(encode_json(config | _CONFIG_KEYS[layout]))
    return Path(folder)


def write_shards(folder: Path, shards: list[dict[str, Labelled]], *, hollow: bool = False) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    placed: dict[str, Tensor] = {}
    for number, shard in enumerate(shards):
        file = shard_name(number, len(shards))
        contents = {name: (label, array.shape) for name, (label, array) in shard.items()}
        header, tensors = lay_out_shard(file, contents, "pt")
        placed |= tensors
        with open(folder / file, "wb") as stream:
            stream.write(header)
            stream.truncate(len(header) + sum(tensor.nbytes for tensor in tensors.values()))
            for name in () if hollow else tensors:
                stream.seek(tensors[name].offset)
                stream.write(raw_bytes(mx.contiguous(shard[name][1])).data)
    (folder / INDEX).write_bytes(encode_json(make_index(placed)))


def _shard_key(name: str, layout: str) -> str:
    """What the tensors of one shard share: a layer, or a kind of module if experts are stacked."""
    layer = re.match(r"(.*?\.\d+\.)?", name)
    assert layer is not None
    if layout in _PER_EXPERT:
        return layer[0]
    return name if name.endswith("_proj") else name.removeprefix(layer[0]).partition(".")[0]


def _released(
    model_type: str, weights: Mapping[str, mx.array], layout: str
) -> Iterator[tuple[str, Labelled]]:
    table = architecture_named(model_type).names
    for name, array in _fused(weights, experts=layout not in _PER_EXPERT).items():
        if ".wo_a." in name:
            array = array.flatten(0, 1)
        quantized = layout != "bf16" and re.fullmatch(QUANTIZED[model_type], name)
        if mx.issubdtype(array.dtype, mx.integer):
            parts = {name: ("I64", array.astype(mx.int64))}
        elif quantized and array.shape[-1] % 32 == 0:
            parts = _quantize(name, array, layout)
        else:
            dtype = mx.float32 if re.fullmatch(_FLOAT32[model_type], name) else mx.bfloat16
            parts = {name: (LABELS[dtype], array.astype(dtype))}
        for part, (label, data) in parts.items():
            released = table.as_released(part)
            if layout in _PER_EXPERT and released.endswith(".experts.down_proj"):
                released += ".weight"  # which only the stacked tensor lacks
            if layout in _PER_EXPERT and ".experts." in released:
                for expert in range(len(data)):
                    yield (
                        released.replace(".experts.", f".experts.{expert}."),
                        (label, data[expert]),
                    )
            else:
                yield released, (label, data)


def _fused(weights: Mapping[str, mx.array], experts: bool) -> dict[str, mx.array]:
    """With Hy4's `kv_b_proj`, and with `gate_up_proj` if `experts` are fused too."""
    fused = dict(weights)
    for name in weights:
        if name.endswith("embed_q.weight"):
            keys, values = fused.pop(name), fused.pop(name.replace("embed_q", "unembed_out"))
            both = mx.concatenate([keys.swapaxes(1, 2), values], axis=1)
            fused[name.replace("embed_q", "kv_b_proj")] = both.flatten(0, 1)
        elif experts and name.endswith("switch_mlp.gate_proj.weight"):
            halves = [fused.pop(name), fused.pop(name.replace("gate_proj", "up_proj"))]
            fused[name.replace("gate_proj", "gate_up_proj")] = mx.concatenate(halves, axis=1)
    return fused


def _quantize(name: str, array: mx.array, layout: str) -> dict[str, Labelled]:
    if layout == "mxfp8":
        codes, scales, *_ = mx.quantize(array, mode="mxfp8")
        return {name: ("F8_E4M3", codes.view(mx.uint8)), f"{name}_scale": ("U8", scales)}
    scale_name = name.removesuffix("weight") + "scale"
    if layout == "fp4" and ".switch_mlp." in name:
        codes, scales, *_ = mx.quantize(array, mode="mxfp4")
        return {name: ("I8", codes.view(mx.int8)), scale_name: ("F8_E8M0", scales)}

    *stack, rows, width = array.shape
    padding = [(0, 0)] * len(stack) + [(0, -rows % BLOCK), (0, -width % BLOCK)]
    padded = mx.pad(array.astype(mx.float32), padding)
    blocks = padded.reshape(*stack, math.ceil(rows / BLOCK), BLOCK, -1, BLOCK)
    largest = mx.maximum(mx.abs(blocks).max(axis=(-3, -1), keepdims=True), 1e-4)
    exponents = (mx.ceil(mx.log2(largest / MAX_FP8)) + 127).astype(mx.uint32)
    powers = (exponents << 23).view(mx.float32)
    factors = largest / MAX_FP8 if layout == "block-fp8" else powers
    codes = mx.to_fp8(blocks / factors).reshape(padded.shape)[..., :rows, :width]
    if layout == "block-fp8":
        return {name: ("F8_E4M3", codes), f"{name}_scale": ("F32", factors.squeeze((-3, -1)))}
    label, scales = ("F32", powers) if layout == "base" else ("F8_E8M0", exponents.astype(mx.uint8))
    return {name: ("F8_E4M3", codes), scale_name: (label, scales.squeeze((-3, -1)))}
