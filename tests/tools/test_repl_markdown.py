import io

from rich.console import Console

from mlx_hyds.tools.repl.markdown import Blocks, render, visible

BLOCKS = [
    "Intro\nline\n",
    "1. One\n\n   still one\n",
    "````md\n```\n\ninner\n```\n````\n",
    "```inline``` is no fence\n",
    "End",
]


def shown(text):
    rows = render(text, Console(file=io.StringIO(), width=60), aside=False)
    return ["".join(part.text for part in row).rstrip() for row in rows]


def test_blocks_are_the_same_however_the_stream_is_cut():
    text = "\n".join(BLOCKS)
    for i in range(len(text)):
        blocks = Blocks()
        assert [*blocks.feed(text[:i]), *blocks.feed(text[i:]), *blocks.close()] == BLOCKS


def test_only_a_screenful_of_long_code_is_redrawn():
    blocks = Blocks()
    blocks.feed("```py\n" + "x = 1\n" * 1000 + "y")
    assert blocks.tail(2, 80) == "```py\nx = 1\nx = 1\ny"


def test_nothing_that_the_model_wrote_is_dropped_or_obeyed():
    assert shown("**A** vector<int> [red]b[/red]\n<div>") == ["A vector<int> [red]b[/red]", "<div>"]
    assert visible("\x1b[2J\r\x9b\u202e\té\n") == "\\x1b[2J\\r\\x9b\\u202e\té\n"
    assert "\x1b" not in shown("&#27;[2J [a](&#27;b) [c](d%1Be) <http://f/%1B>")[0]
