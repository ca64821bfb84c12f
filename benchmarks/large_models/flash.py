"""The whole of Flash through stock `mlx_lm.generate`, in a tenth of its size."""

import json
import os
import resource
import subprocess
import sys
import time

import mlx.core as mx

from devtools.graphcount.ours import hollow_conversion
from devtools.releases import sparse_release
from devtools.stand_ins import write_chat_files
from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.checkpoint.reader import Checkpoint
from mlx_hyds.settings import GIB

MEMORY_GIB = 16
TOKENS = 3  # one already needs more experts than the pool holds, and takes a CPU half a minute
GENERATE = """
import runpy
from mlx_hyds.offload.residency import Residency
made, init = [], Residency.__init__
Residency.__init__ = lambda self, *args: made.append(self) or init(self, *args)
runpy.run_module("mlx_lm", run_name="__main__")
for one in made:
    print(len(one.expert_in), "slots,", one.hits, "hits,", one.evictions, "evictions")
assert any(one.evictions for one in made), "the cache never filled"
"""


def vary_the_routing(folder):
    """The head is filled too, since all-zero logits are an error. The rest stays a hole."""
    for name, tensor in Checkpoint(LocalFiles(folder)).tensors.items():
        if name.endswith("tid2eid"):
            values = (mx.random.randint(0, 256, (tensor.shape[0], 1)) + 41 * mx.arange(6)) % 256
        elif name.endswith(
            ("embed_tokens.weight", "norm.weight", ".gate.weight", "lm_head.weight")
        ):
            scale = 0.02 if ".gate." in name or "lm_head" in name else 1
            values = mx.random.normal(tensor.shape, tensor.dtype, scale=scale)
        else:
            continue
        with open(folder / tensor.file, "r+b") as stream:
            stream.seek(tensor.offset)
            stream.write(raw_bytes(values).data)


def write_tokenizer(folder, size):
    write_chat_files(folder, "deepseek_v4")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{token}": token for token in range(len(vocabulary), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def run(scratch):
    folder = scratch / "model"
    hollow_conversion(sparse_release(scratch / "release", "flash"), "lossless", folder)
    vary_the_routing(folder)
    write_tokenizer(folder, 129280)
    mx.clear_cache()
    options = [
        "--prompt",
        "Hi",
        "--ignore-chat-template",
        "--max-tokens",
        str(TOKENS),
        "--temp",
        "1",
    ]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", GENERATE, "generate", "--model", folder, *options],
        env=os.environ | {"MLX_HYDS_MEMORY_GB": str(MEMORY_GIB)},
        check=True,
    )
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak resident memory {peak / GIB:.2f} GiB")
    print(f"{seconds:.0f} s, with {usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
    if peak > MEMORY_GIB * GIB:
        sys.exit(f"that is more than {MEMORY_GIB} GiB")
