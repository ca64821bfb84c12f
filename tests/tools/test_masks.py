from xml.etree import ElementTree

import numpy as np

from devtools.stand_ins import write_babbler
from devtools.tiny import random_tokens, tiny_model
from mlx_hyds.cli import main
from mlx_hyds.tools.masks import FUTURE, MAX_CELLS, POOLED, TOKEN, UNSEEN, pictures, scaled_down


def test_each_kind_of_layer_shows_its_own_pattern():
    sliding, sparse, heavy, full, shared = (picture.cells for picture in scaled_down(40))
    assert sliding[29].tolist() == [UNSEEN] * 24 + [TOKEN] * 6 + [FUTURE] * 10
    assert heavy[29].tolist() == [POOLED] * 24 + [TOKEN] * 6 + [FUTURE] * 10
    assert heavy[22].tolist() == [POOLED] * 12 + [UNSEEN] * 5 + [TOKEN] * 6 + [FUTURE] * 17
    assert 0 < (sparse == POOLED).sum(axis=1).max() <= 2 * 8  # two entries of eight tokens
    assert (full == TOKEN).sum(axis=1).tolist() == [*range(1, 8), *[8] * 33]
    assert np.array_equal(full, shared)


def test_a_long_text_still_fits_the_page():
    for picture in pictures(tiny_model("deepseek_v4"), random_tokens(201)):
        assert MAX_CELLS // 2 < len(picture.cells) <= MAX_CELLS
        assert (np.diag(picture.cells) == TOKEN).all()


def test_the_command_draws_a_model_in_the_terminal_and_as_svg(tmp_path, capsys):
    folder, svg = write_babbler(tmp_path / "model", "hy_v4"), tmp_path / "masks.svg"
    assert main(["masks", "--model", str(folder), "--prompt", "abcd", "--svg", str(svg)]) == 0
    assert "layer 2: SharedAttention\n█\n██\n███\n████\n" in capsys.readouterr().out
    assert len(ElementTree.parse(svg).findall("{*}g")) == 2
