import shlex

import pytest

from mlx_hyds.cli import main
from mlx_hyds.tools import demo

EXCHANGE = """\
    user  My name is Ada.
  thinks  I must remember that.
    says  Welcome, Ada!
    user  What is 3 plus 4?
  thinks  I add 3 and 4 to get 7.
    says  It is 7.
    user  What is the weather in Paris?
  thinks  I ask the tool about Paris.
   calls  get_weather {"city": "Paris"}
    tool  sunny
  thinks  The tool says sunny.
    says  It is sunny in Paris.
    user  What is my name?
  thinks  I look back and find Ada.
    says  Your name is Ada.
"""


def test_both_samples_hold_the_whole_exchange_and_leave_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(EXCHANGE) == 2
    assert "not DeepSeek's or Tencent's weights" in printed
    assert not list(tmp_path.iterdir())


@pytest.fixture
def no_questions(monkeypatch):
    monkeypatch.setattr(demo, "QUESTIONS", ())


def test_the_suggested_commands_name_the_kept_models(no_questions, tmp_path, capsys):
    folder = tmp_path / "my :smile: samples"
    assert main(["demo", "--keep", str(folder)]) == 0
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [command[-1] for command in commands] == [str(folder / name) for name in demo.TITLES]
    assert all((folder / name / "config.json").is_file() for name in demo.TITLES)


def test_keeping_overwrites_nothing(no_questions, tmp_path, capsys):
    mine = tmp_path / "hy_v4" / "config.json"
    mine.parent.mkdir()
    mine.write_text("mine")
    assert main(["demo", "--keep", str(tmp_path)]) == 1
    assert str(mine.parent) in capsys.readouterr().err
    assert mine.read_text() == "mine"
    assert not (tmp_path / "deepseek_v4").exists()
