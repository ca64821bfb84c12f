import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import mlx.core as mx
import pytest

import mlx_hyds
from devtools.releases import LAYOUTS, read_checkpoint, save_checkpoint, small_release
from devtools.stand_ins import write_chat_files
from mlx_hyds.checkpoint.formats import Trellis
from mlx_hyds.ops.runtime.examples import Draw

WIDE = {"moe_intermediate_size": 128, "n_routed_experts": 6}  # four ranks get 1, 2, 1 and 2
DEEPSEEK = WIDE | {
    "o_groups": 4,
    "num_hash_layers": 2,
    "dspark_target_layer_ids": [3],
}
HY4 = WIDE | {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2}
SIX_BITS = {"quantize": True, "q_bits": 6, "q_group_size": 32}
# name: (released layout, drafter, config, the converter's options)
MODELS = {
    "deepseek": ("fp4", "dspark", DEEPSEEK, {}),
    "deepseek-float": ("fp4", "mtp", DEEPSEEK, {"dequantize": True}),
    "narrow": ("fp4", "mtp", DEEPSEEK | {"moe_intermediate_size": 32}, {}),
    "hy4": ("bf16", "mtp", HY4, SIX_BITS),
    "hy4-float-tied": ("bf16", "mtp", HY4 | {"tie_word_embeddings": True}, {}),
}


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """Holds `MODELS`, converted into several shards each, and `trellis`."""
    root = tmp_path_factory.mktemp("models")
    for name, (layout, drafter, config, options) in MODELS.items():
        release = small_release(root / f"{name}-release", layout, drafter=drafter, **config)
        write_chat_files(release, LAYOUTS[layout])
        with mock.patch("mlx_hyds.converter.output.SHARD_BYTES", 100_000):
            mlx_hyds.convert(release, root / name, dtype="float32", quiet=True, **options)
    config, arrays = read_checkpoint(root / "hy4-float-tied")
    save_checkpoint(root / "trellis", config | Trellis.CONFIG, arrays | trellis_experts(arrays))
    write_chat_files(root / "trellis", "hy_v4")
    return root


def trellis_experts(arrays):
    """Random ones for these arrays' routed experts. Small groups let ranks split their width."""
    form, draw, coded = Trellis(mx.float32, 3, 32), Draw(), {}
    for name in sorted(name for name in arrays if ".switch_mlp." in name):
        shape = arrays[name].shape
        made = draw.matrix(shape, form, shape[-1] ** -0.5).arrays
        coded |= zip(form.arrays(name, shape), made, strict=True)
    shared = (name for name in coded if name.endswith("up_proj.channel_scales"))
    return coded | {name: coded[name.replace("up_proj", "gate_proj")] for name in shared}


@pytest.fixture(autouse=True, scope="module")
def ranks_wait_asleep(tmp_path_factory):
    """It only saves time, so a machine without the means does without."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and shutil.which("g++"):
            source = Path(__file__).with_name("patient_recv.cpp")
            library = tmp_path_factory.mktemp("preload") / "patient_recv.so"
            subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library], check=True)
            patch.setenv("LD_PRELOAD", str(library), prepend=":")
        yield
