"""The files that the macOS workflow gives to Apple's compiler."""

from itertools import chain

import pytest

from devtools.kernel_sources import PREAMBLE, searches, with_adapters, write_sources
from devtools.metalsim.compiler import kernel_library
from devtools.metalsim.intercept import HAS_GPU
from devtools.metalsim.translate import translate
from mlx_hyds.ops.runtime.kernel import SOURCES
from mlx_hyds.tools.synthetic import synthetic_model
from mlx_hyds.tuning.self_check import calls_of


@pytest.mark.skipif(HAS_GPU, reason="the simulator's compiler stands in for Apple's")
def test_every_kernel_is_written_whole_in_each_back_end(tmp_path):
    model = synthetic_model("flash")
    model.int8 = True
    write_sources(chain(searches(), calls_of(model), with_adapters(model)), tmp_path)
    written = {path.name.partition("-")[0] for path in tmp_path.glob("metal?/*")}
    only_for_trellis = {"hadamard_choices"}
    assert {path.stem for path in SOURCES.glob("*.metal")} - written == only_for_trellis

    for place, macro in (("metal3", "FLOAT_FACTORS"), ("metal4", "TENSOR_UNITS")):
        texts = (path.read_text() for path in sorted(tmp_path.glob(f"{place}/index_scores-*")))
        source = next(text for text in texts if f"#define {macro} 1" in text)
        assert kernel_library(translate(source.removeprefix(PREAMBLE)).cpp, False).exists()
