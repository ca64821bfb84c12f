"""A damaged model gets one line from the commands that load it, before anything is loaded."""

import pytest

from devtools.stand_ins import write_babbler
from mlx_hyds import cli


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-9], "truncated"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/", "LFS pointer"),
        ("tokenizer.json", lambda data: data[:-9], "not valid JSON"),
        ("tokenizer.json", None, "missing"),
        ("config.json", lambda data: b"\xef\xbb\xbf" + data, "byte-order mark"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, capsys, file, damage, cause):
    path = write_babbler(tmp_path, "hy_v4") / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    for command in (["chat"], ["serve", "--port", "0"], ["masks", "--prompt", "Hi"]):
        assert cli.main([*command, "--model", str(tmp_path)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert file in line and cause in line


def test_our_commands_say_when_the_models_are_left_to_mlx_lm(tmp_path, capsys, monkeypatch):
    folder = write_babbler(tmp_path, "hy_v4")
    monkeypatch.setenv("MLX_HYDS", "off")
    assert cli.main(["chat", "--model", str(folder)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "MLX_HYDS=off" in line
