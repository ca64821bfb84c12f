"""The examples of the manual run: today's, and those of version 0.2.0.

`stored/version_2/manual/` has the examples of commit 4eaf6b0, page by page and word for word.
Here every model that they name is the DeepSeek sample model.
"""

import importlib
import io
import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import mlx.core as mx
import mlx_lm
import pytest

from mlx_hyds import cli
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.models.deepseek_v4.block import Block
from mlx_hyds.tools.demo import SAMPLES, convert_sample
from tests.server.serving import serving

ROOT = Path(__file__).parents[1]
RELEASED = sorted((ROOT / "tests/stored/version_2/manual").iterdir())
CURRENT = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASE = "deepseek-ai/DeepSeek-V4-Flash-0731"
TEXT = "My name is Ada. What is 3 plus 4? It is 7. Tell me a story about a fox.\n" * 8


def examples(page):
    """(language, text) of each command of ours or of mlx-lm, and of each program and data file."""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "sh":
            yield from (("sh", line) for line in re.findall(r"^mlx_(?:hyds |lm\.).*", text, re.M))
        elif language == "python" or text.startswith(("version =", '{"messages"')):
            yield language, text


def pages():
    """The pages that have examples, less today's that have the same ones as then."""
    found = {}
    for version, paths in (("0.2.0", RELEASED), ("today", CURRENT)):
        for path in paths:
            if steps := tuple(examples(path)):
                found.setdefault(steps, f"{version}/{path.name}")
    return [pytest.param(steps, id=name) for steps, name in found.items()]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return convert_sample("deepseek_v4", tmp_path_factory.mktemp("manual"))


class Reader:
    """Someone who types a page's examples in order, in a folder that has what they name."""

    def __init__(self, monkeypatch, servers):
        self.monkeypatch, self.servers, self.url = monkeypatch, servers, ""
        self.names = {"mlx_lm": mlx_lm, "tokens": mx.arange(3, 9)[None]}

    def sh(self, line):
        line = re.sub(r"--iters \d+", "--iters 2", re.sub(r" +#.*| [<>] \S+", "", line))
        program, *words = shlex.split(line.replace("~", str(Path.home())))
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello!\n")))
        if program == "mlx_lm.lora":  # on a CPU, compiling a training step takes a minute
            self.monkeypatch.setattr(mx, "compile", lambda step, **_: step)
            # `--grad-checkpoint` patches the class for good, which later tests would meet.
            self.monkeypatch.setattr(Block, "__call__", Block.__call__)
        if program != "mlx_hyds":
            self.monkeypatch.setattr(sys, "argv", [program, *words])
            importlib.import_module(program).main()
        elif words[0] == "serve":
            self.url = self.servers.enter_context(serving(*words[2:])).server.url
        elif words[0] == "launch":
            port = str(urlsplit(self.url).port)
            assert cli.main([*words[:2], "--print", "--port", port, *words[2:]]) == 0, line
        else:
            assert cli.main(words) == 0, line

    def python(self, text):
        if "model(tokens)" in text:
            self.names["model"] = mlx_lm.load("out")[0]
        if imported := re.search(r"with (\w+).*# from (\S+)", text):
            exec(f"from {imported[2]} import {imported[1]}", self.names)
        exec(text.replace("http://127.0.0.1:8080/v1", self.url), self.names)

    def toml(self, text):
        Path("recipe.toml").write_text(text)
        assert load_recipe("recipe.toml").rules

    def json(self, text):
        Path("data").mkdir()
        for split in ("train", "valid"):
            Path(f"data/{split}.jsonl").write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize("steps", pages())
def test_a_page_of_examples_runs(steps, converted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (RELEASE, "SOURCE"):
        shutil.copytree(SAMPLES / "deepseek_v4", name)
    for name in ("out", "CONVERTED", f".cache/mlx_hyds/models/{Path(RELEASE).name}"):
        if not any(f"--mlx-path {name}" in text for _, text in steps):
            shutil.copytree(converted, name)
    for name in ("work.txt", "held-out.txt"):
        Path(name).write_text(TEXT)
    with ExitStack() as servers:
        reader = Reader(monkeypatch, servers)
        for language, text in steps:
            getattr(reader, language)(text)
