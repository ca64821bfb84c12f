import re

import mlx.core as mx
import numpy as np
import pytest

from devtools.releases import published
from mlx_hyds.ops.route import SCORES, Routing, route
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.kernel import SOURCES
from tests.ops.compare import assert_matches_definition

FLASH = Routing(6, "sqrtsoftplus", True, 1.5)


@pytest.mark.parametrize(
    ("count", "rule"),
    [
        (256, FLASH),
        (384, Routing(6, "sqrtsoftplus", True, 2.5)),
        (256, Routing(8, "sigmoid", True, 2.827)),
        *((37, Routing(5, scoring, False, 0.7)) for scoring in SCORES),
        (3, Routing(3, "softmax", True, 1.0)),
    ],
)
def test_scores_and_hash_tables(metal, count, rule):
    draw = Draw()
    logits = draw.normal([2, 21, count], scale=3.0)
    assert_matches_definition(route, logits, rule, bias=draw.normal([count], scale=0.2))
    fixed = draw.integers([1, 1, rule.top_k], 0, count)
    assert_matches_definition(route, logits[:1, :1], rule, fixed=fixed)
    assert metal.launches == {"route": 2}


@pytest.mark.parametrize("real", [True, False], ids=["real", "made up"])
def test_a_large_bias_with_small_differences(metal, real):
    draw = Draw()
    if real:
        path = published("deepseek-v4/weight-samples/gate.bias.bin")
        bias = mx.array(np.fromfile(path, np.float32))
    else:
        bias = 9 + draw.normal([256], scale=0.05)
    logits = draw.normal([1, 200, 256])
    experts, _ = assert_matches_definition(route, logits, FLASH, bias=bias)
    narrowed, _ = route(logits, FLASH, bias=bias.astype(mx.bfloat16).astype(mx.float32))
    assert not mx.array_equal(experts, narrowed)  # so this bias does tell precisions apart


@pytest.mark.parametrize("rows", [4, 16])
def test_rows_that_are_not_live_choose_no_expert(metal, rows):
    logits, bias, live = Draw().normal([1, rows, 256]), mx.zeros(256), mx.arange(rows)[None] < 2
    experts, _ = assert_matches_definition(route, logits, FLASH, bias=bias, live=live)
    assert mx.array_equal(experts[:, :2], route(logits, FLASH, bias=bias)[0][:, :2])
    assert (experts[:, 2:] == -1).all()


def test_ties_go_to_the_lowest_expert(metal):
    logits = mx.zeros((1, 1, 256))
    logits[0, 0, 200] = 1
    experts, _ = route(logits, FLASH, bias=mx.zeros(256))
    assert experts.tolist() == [[[200, 0, 1, 2, 3, 4]]]


def test_extreme_logits_still_name_real_experts(metal):
    draw = Draw()
    assert_matches_definition(route, draw.normal([1, 9, 256], scale=200), FLASH, bias=mx.zeros(256))
    experts, _ = route(mx.full((1, 1, 256), mx.nan), FLASH, bias=mx.zeros(256))
    assert experts.tolist() == [[[0, 1, 2, 3, 4, 5]]]


@pytest.mark.parametrize("centre", [-8, -12, -16, -30])
def test_small_scores_keep_their_precision(metal, centre):
    logits = centre + Draw().normal([1, 9, 256])
    fixed = mx.broadcast_to(mx.arange(6), (1, 9, 6))
    _, weights = route(logits, Routing(6, "sqrtsoftplus", False, 1.0), fixed=fixed)
    exact = np.sqrt(np.log1p(np.exp(np.array(logits[..., :6], np.float64))))
    np.testing.assert_allclose(np.array(weights), exact, rtol=1e-6)


@pytest.mark.parametrize("path", sorted(SOURCES.iterdir()), ids=lambda path: path.name)
def test_no_kernel_takes_fast_maths_unawares(path):
    """In a custom kernel a bare `log` or `exp` is the fast one, also inside MLX's `log1p`."""
    code = re.sub("//.*", "", path.read_text())
    functions = "exp2?|log(?:2|10|1p)?|r?sqrt|powr?|sin|cos|tanh?"
    assert not re.findall(rf"(?<!precise::)(?<!fast::)\b(?:{functions})\(", code)
