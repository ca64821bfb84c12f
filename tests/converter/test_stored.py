"""What version 0.1.0 (commit ab8792d) wrote still opens. The files in `stored/` are its own.

They come from DeepSeek's sample model, with `--recipe 3bit --calibration text.txt` and an
interruption after 60 slices. `fit-128.toml` comes from a sparse Flash-0731.
"""

import hashlib
import shutil
from pathlib import Path

import pytest

import mlx_hyds
from devtools.releases import contents
from mlx_hyds.converter.output import JOURNAL, STATISTICS
from mlx_hyds.errors import InputError

STORED = Path(__file__).with_name("stored")
SAMPLE = Path(mlx_hyds.__file__).with_name("samples") / "deepseek_v4"
SHARD = "model-00001-of-00001.safetensors"
HEADER_SHA256 = "d157cc660739eba3c3fe45d3809bbfbf7914c0341a3bde4044e9aaff2d719f45"


def test_its_statistics_are_reused(tmp_path):
    mlx_hyds.convert(SAMPLE, tmp_path, recipe="3bit", calibration=STORED / STATISTICS, quiet=True)
    shard = (tmp_path / SHARD).read_bytes()
    header = shard[: 8 + int.from_bytes(shard[:8], "little")]
    assert hashlib.sha256(header).hexdigest() == HEADER_SHA256  # every tensor is where it was


def test_its_unfinished_conversion_is_refused_and_left_as_it_is(tmp_path):
    for file in (JOURNAL, STATISTICS):
        shutil.copy(STORED / file, tmp_path)
    for file in (SHARD, ".staging"):
        (tmp_path / file).write_bytes(b"half")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="another version of mlx_hyds: finish it with that"):
        mlx_hyds.convert(SAMPLE, tmp_path, recipe="3bit", calibration=STORED / "text.txt")
    assert contents(tmp_path) == before
