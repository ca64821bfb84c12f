import io
import random
import re
from collections import Counter

import pytest
from rich.cells import cell_len
from rich.console import Console

from mlx_hyds.tools.repl.markdown import Blocks, render, visible

BLOCKS = [
    "Intro\nline\n",
    "1. One\n\n   still one\n",
    "````md\n```\n\ninner\n```\n````\n",
    "```py\n    ```\n\nstill code\n```\n",
    "```inline``` is no fence\n",
    "End",
]


def shown(text, width=60):
    rows = render(text, Console(file=io.StringIO(), width=width), aside=False)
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


@pytest.mark.parametrize(
    "text",
    [
        *("2*3*4", "2**3**4", "x**2 + (y)**(2)", "f(**a, **b)", "**/a/** and **/*.py", "rm *tmp*"),
        *("|x|**2 + |y|**n", "|x|**2 + |y|**-1", "é**à + è**ù", "x **y + z**-1", "{**a,**{1: 2}}"),
        *("__init__.py and _private_", "[1]: https://a.b/c", "[a](b 'c') ![d](e) <f@g.h>"),
        *(
            r"C:\new\*.txt \\host\_a \[x\] \`a\`",
            "a\\\nb",
            "&amp; &#65; &nbsp;",
            "~~a~~ <!-- b -->",
        ),
        *("7. a\n7) b\n+ c\n  - d\n> e", "# C# #", "a\n===", "***", "    **a** `b`", "a\n\n\nb"),
        "```python title=a.py\n**a** `b`\n\n  c\n```",
    ],
)
def test_what_only_looks_like_markup_is_shown_as_written(text):
    assert shown(text) == text.split("\n")


def test_bold_and_code_lose_only_their_marks():
    assert shown("**Note:** `a**b**` is **`c`** 是**重点**。``d`e``") == [
        "Note: a**b** is c 是重点。d`e"
    ]
    assert shown("- one two three four five", 16) == ["- one two three", "  four five"]


def test_a_table_keeps_every_cell():
    header, _, *rows = shown("| a | b |\n|---|--:|\n| `x|y` | 1 \\| 2 | extra |\n| z |")
    assert [row.split() for row in (header, *rows)] == [
        ["a", "b"],
        ["x|y", "1", "\\|", "2", "extra"],
        ["z"],
    ]


PIECES = [
    *"\n\n\n\n    \t*_`\\|#>-[]()<&;:!~=+.a1é界🙂\u0301⚠\ufe0f\u200d\u2028\ufeff\xa0",
    *(
        "**",
        "\n\n",
        "\n```\n",
        "\n```py\n",
        "\n~~~c\n",
        "\n```console\n$ ",
        "\n1. ",
        "\n- ",
        "\n> ",
    ),
    *("\n# ", "\n[1]: b", "&lt;", "<b>", "[red]", ":smile:", "word", "long" * 12, "界" * 25),
]


@pytest.mark.parametrize("table", ["", "| a | b |\n|---|---|\n"])
def test_any_reply_keeps_its_characters_at_any_width(table):
    rng = random.Random(0)
    for _ in range(150):
        text, blocks = table + "".join(rng.choices(PIECES, k=rng.randrange(40))), Blocks()
        width = rng.choice([5, 13, 20, 31, 80])
        rows = [row for x in [*blocks.feed(text), *blocks.close()] for row in shown(x, width)]
        assert "\u200d" in text or all(cell_len(row) <= width for row in rows), text
        written, seen = (re.sub(r"\s|`|\*", "", x) for x in (text, "".join(rows)))
        if table:  # its cells wrap side by side
            assert not Counter(written.replace("|---|---|", "").replace("|", "")) - Counter(seen)
        else:
            assert seen == written, text
        assert (text.count("*") - "".join(rows).count("*")) in range(0, 2 * text.count("**") + 1, 4)
