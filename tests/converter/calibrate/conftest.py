import pytest

from mlx_hyds.converter.calibrate import calibrate, one_pass
from tests.converter.calibrate.texts import TEXT


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture(scope="module", autouse=True)
def short_held_out_passage():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrate, "HELD_OUT_TOKENS", 24)
        patch.setattr(one_pass, "SCORED_TOKENS", 7)
        yield
