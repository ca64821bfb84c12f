"""What version 0.1.0 (commit ab8792d) wrote still opens. The files in `stored/` are its own.

They come from DeepSeek's sample, with `--recipe 3bit --calibration text.txt` and an interruption
after 60 slices. The two `fit-128` files come from a sparse Flash-0731.
"""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

import mlx_hyds
from mlx_hyds.converter.output import JOURNAL, STATISTICS, Output

STORED = Path(__file__).with_name("stored")
SAMPLE = Path(mlx_hyds.__file__).with_name("samples") / "deepseek_v4"
SHARD = "model-00001-of-00001.safetensors"
HEADER_SHA256 = "d157cc660739eba3c3fe45d3809bbfbf7914c0341a3bde4044e9aaff2d719f45"


def test_its_statistics_are_reused_and_its_unfinished_conversion_continues(tmp_path, monkeypatch):
    source = shutil.copytree(SAMPLE, tmp_path / "source")
    for shard in source.glob("*.safetensors"):
        os.utime(shard, ns=(0, 0))
    writes, write, limit = [], Output.write, None

    def counted(*args):
        if len(writes) == limit:
            raise KeyboardInterrupt
        writes.append(write(*args))

    def convert(folder, calibration):
        writes.clear()
        given = STORED / calibration
        mlx_hyds.convert(source, tmp_path / folder, recipe="3bit", calibration=given, quiet=True)
        return (tmp_path / folder / SHARD).read_bytes(), len(writes)

    monkeypatch.setattr(Output, "write", counted)
    whole, slices = convert("whole", STATISTICS)
    header = whole[: 8 + int.from_bytes(whole[:8], "little")]
    assert hashlib.sha256(header).hexdigest() == HEADER_SHA256  # every tensor is where it was

    limit = 60
    with pytest.raises(KeyboardInterrupt):
        convert("half", STATISTICS)
    for file in (JOURNAL, STATISTICS):
        shutil.copy(STORED / file, tmp_path / "half")
    (tmp_path / "half" / ".staging").write_bytes(b"torn")
    limit = None
    assert convert("half", "text.txt") == (whole, slices - 60)
    assert not list((tmp_path / "half").glob(".staging*"))
