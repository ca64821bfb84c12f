"""Replies as the models really write them, however the stream is cut.

In the cases, `@` stands for DSML's token, and Hy4's tags lack their suffix.
"""

import contextlib
import json
import random
import re
import sys

import pytest

from mlx_hyds.chat import dsml, hy_v4
from mlx_hyds.chat.markup import Lexeme
from mlx_hyds.chat.parser import AmbiguousCalls, ReplyParser, parse
from mlx_hyds.chat.parser.events import CallArguments, CallEnd, CallStart, Content, Reasoning
from tests.chat.replies import summary

DSML, HY4 = dsml.MARKUP, hy_v4.markup(["<think>"])
PROPERTIES = {"cmd": {"type": "string"}, "n": {"type": "integer"}}
TOOLS = [{"name": "run", "parameters": {"properties": PROPERTIES}}, {"name": "done"}]

B, B_, I_, P_ = "<@tool_calls>\n", "</@tool_calls>", "</@invoke>\n", "</@parameter>\n"
RUN, DONE = '<@invoke name="run">\n', '<@invoke name="done">\n'
CMD, N = '<@parameter name="cmd" string="true">', '<@parameter name="n" string="false">'
LS = f"{RUN}{CMD}ls{P_}{I_}"
HY_RUN = "<tool_call>run<arg_key>cmd</arg_key><arg_value>ls"
HY_N = "<arg_key>n</arg_key><arg_value>3</arg_value>"
ls, ls3, done = ("run", {"cmd": "ls"}), ("run", {"cmd": "ls", "n": 3}), ("done", {})


def real(text):
    return text.replace("@", dsml.TOKEN)


def stream(markup, chunks, tools=TOOLS, thinking=False, stop=(), cut_off=False, streamed=False):
    """The reasoning, content and calls, having checked what a client is streamed of each call."""
    parser = ReplyParser(markup, thinking=thinking, tools=tools, stop=stop, streamed=streamed)
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    events += parser.finish(cut_off=cut_off)
    start = None
    for event in events:
        match event:
            case CallStart():
                assert start is None
                start, arguments = event, ""
            case CallArguments(text):
                arguments += text
            case CallEnd(call):
                assert call == vars(start) | {"arguments": json.loads(arguments.encode())}
                start = None
            case Content(text) if start:
                assert arguments and start.name in text
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)
                start = None
    assert start is None
    reasoning, content, calls = summary(events)
    return reasoning, content, [(call["name"], call["arguments"]) for call in calls]


def read(markup, text, **options):
    """The one result of every way of splitting the text in two, and of single characters."""
    text = real(text)
    whole = stream(markup, [text], **options)
    assert stream(markup, [text], **options, streamed=True) == whole
    for chunks in [list(text), *([text[:i], text[i:]] for i in range(len(text)))]:
        assert stream(markup, chunks, **options) == whole, chunks
    return whole


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f'{B}<@invoke name="done"/>\n{B_}', [done]),
        (f'{B}<@invoke name="done" />{LS}{B_}', [done, ls]),
        (f"{B}{RUN}{CMD}ls{P_}</@inv>\n{DONE}{I_}{B_}", [ls, done]),
        (f"{B}{RUN}{CMD}ls{P_}{DONE}{LS}{B_}", [ls, done, ls]),
        (f"{B}{RUN}{CMD}ls{P_}{P_}{B_}", [ls]),
        (f"{B}{RUN}{CMD}ls{P_}{B_}", [ls]),
        (f"{B}{RUN}{CMD}ls\n{I_}{B_}", [ls]),
        (f"{B}{RUN}{CMD}ls\n{B_}", [ls]),
        (f"{B}{RUN}{CMD}ls\n{N}3{P_}{I_}{B_}", [ls3]),
        (f"{B}{RUN}{CMD}ls{N}3{I_}{B_}", [ls3]),
        (f"{B}{RUN}{CMD}ls</@paramter>\n{N}3{P_}{I_}{B_}", [ls3]),
        (f"{B}{RUN}{CMD}ls{I_}{N}3{P_}{I_}{B_}", [ls3]),
        (f"{B}{RUN}{CMD}ls{P_}{N}3{P_}{I_}".replace("true", "yes").replace("false", "no"), [ls3]),
        (f"{B}{RUN}{CMD}ls{P_}{N}3{P_}{I_}".replace("false", "true"), [ls3]),
        (f"{B}{RUN}{CMD}7{P_}{I_}".replace("true", "false"), [("run", {"cmd": "7"})]),
        (f"{B}<@invoke name=run>\n<@param string='true' name='cmd' >ls</@>{I_}", [ls]),
        (f'{B}{RUN}<@parameter name="cmd"/>{I_}', [("run", {"cmd": ""})]),
        (f"{LS}{B_}", [ls]),
        (LS, [ls]),
        (f"<@toolcalls>\n{LS}</@toolcalls>", [ls]),
        (f"<@function_calls>\n{LS}</@function_calls>\n", [ls]),
        (f"{B}{LS}{B_}\n{B}{B}{DONE}{I_}{I_}{B_}{B_}</think>", [ls, done]),
        (f'{B}{RUN}{{"cmd": "ls"}}\n{I_}{B_}', [ls]),
        (f'{B}{RUN}{{"arguments": {{"cmd": "ls"}}}}{I_}', [ls]),
        (f'{B}{RUN}<@parameter name="arguments" string="false">{{"cmd": "ls"}}{P_}{I_}', [ls]),
        (f'{B}{RUN}{{"name": "run", "arguments": {{"cmd": "ls"}}}}{I_}', [ls]),
        (f"{B}{RUN}{CMD}ls</parameter>\n{N}3</parameter>\n{I_}{B_}", [ls3]),
        (f"{B}{RUN}{CMD}ls</parameter>\n</invoke>\n{DONE}</invoke>\n{B_}", [ls, done]),
        (f"{B}{RUN}{CMD}</parameter>{P_}{I_}{B_}", [("run", {"cmd": "</parameter>"})]),
        (f"{B}{RUN}{CMD}</invoke>{P_}{I_}{B_}", [("run", {"cmd": "</invoke>"})]),
        (f'{B}<@invoke name="other">{I_}', [("other", {})]),
        (f"<tool_calls>{HY_RUN}</arg_value></arg_value></tool_calls>", [ls]),
        (f"<tool_calls>{HY_RUN}</arg_value></arg_value>", [ls]),
        ("<tool_calls><tool_call>done</arg_value>", [done]),
        (f"{HY_RUN}{HY_N}</tool_call>", [ls3]),
        (f"{HY_RUN}</arg_value>{HY_N}<tool_call>done</tool_call>", [ls3, done]),
        (f"{B}{RUN}{N}3\n{CMD}ls{P_}{I_}", [("run", {"n": 3, "cmd": "ls"})]),
        (f"{B}{LS}{B_}".replace("@", "｜@｜"), [ls]),
        (f"{B}{LS}{B_}".replace("<@", "<||@").replace("/@", "/@|"), [ls]),
        (f"<tool_calls>\n{HY_RUN}</arg_value>\n{HY_N}\n</tool_call>\n</tool_calls>", [ls3]),
        ('<tool_calls><tool_call>run\n{"cmd": "ls"}</tool_call>', [ls]),
    ],
)
def test_a_slip_with_one_reading_is_repaired(text, calls):
    markup = DSML if "@" in text else HY4
    assert read(markup, f"On it.{markup.before_calls}{text}") == ("", "On it.", calls)
    unclosed = real(f"Hm.{markup.before_calls}{text}")
    assert stream(markup, unclosed, thinking=True) == ("Hm.", "", calls)


@pytest.mark.parametrize(
    "text",
    [
        f"So.\n\n{B}I cannot do that.\n{B_}",
        f"So.\n\n{B}{B_}",
        f"So.\n\n{B}",
        f"{B}{RUN}{CMD}rm -rf /tm",
        f"{B}{RUN}{CMD}ls{P_}",
        f"{B}{RUN}{CMD}<a></parameter>\n</invoke>\n",
        f"{B}{RUN}{CMD}ls{P_}{CMD}pwd{P_}{I_}{B_}",
        f"{B}{RUN}{CMD}ls{P_}and then{N}3{P_}{I_}{B_}",
        f"{B}{RUN}{CMD}ls{P_}and then{I_}{B_}",
        f'{B}{RUN}{CMD}ls{P_}<@parameter name="n>3{P_}{I_}{B_}',
        f'{B}{RUN}{CMD}ls\n<@parameter nam="n">3{P_}{I_}{B_}',
        f"{B}{RUN}ls\n{I_}{B_}",
        f"{B}{RUN}[1]\n{I_}{B_}",
        f"{B}<@invoke>\n{CMD}ls{P_}{I_}{B_}",
        f"Write <@tool_calls> and then `{DONE}{I_}`.",
        f"```\n{LS}```",
        f"{B}{RUN}{CMD}pw{LS}{B_}",
        f"{B}{RUN}{CMD}pw\n{I_}{LS}{B_}",
        f"{B}{RUN}{CMD}pw\n{DONE}{I_}{B_}",
        f"{B}{RUN}{CMD}grep {N} file{P_}{I_}{B_}",
        f'{B}{RUN}{CMD}ls\n<@parameter name="other" string="false">3{P_}{I_}{B_}',
        f"{B}{RUN}{CMD}a{P_}{I_}{B_} b{P_}{I_}{B_}",
        f"{B}{RUN}{CMD}a{P_}{I_}{B_}{B}{LS}{B_}{P_}{I_}{B_}",
        f"{B}{RUN}{CMD}a{P_}{CMD}b{LS}{P_}{I_}{B_}",
        f"{B}<@invoke>\n{CMD}{LS}{P_}{I_}{B_}",
        f'{B}{RUN}{{"cmd": "<@invoke name=done/>"}}{I_}{B_}',
        f"{HY_RUN}{HY_N}<tool_call>done</tool_call>",
        "It ends with </@invoke> or with </think>.",
        "Strip <think>\nand\n</think>",
        '\n{"tag":"x</think>"}',
        "It is <",
        "It is <@",
        "It is 7.\n",
        "\n\n",
        f"{HY_RUN}</arg_value>",
        f"{HY_RUN}</arg_value><arg_key>n</arg_key>3</arg_value></tool_call>",
    ],
)
def test_what_has_no_reading_is_content(text):
    assert read(HY4 if "arg_" in text else DSML, text) == ("", real(text), [])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        ("Use <@tool_calls> here.</think>No.", "Use <@tool_calls> here.", "No.", []),
        ("Use <@tool_calls></think>No.", "Use <@tool_calls>", "No.", []),
        (f"Say:\n{B}{LS}{B_}\nOr not.</think>No.", f"Say:\n{B}{LS}{B_}\nOr not.", "No.", []),
        (f"Say:\n{B}{LS}{B_}\nOr n", f"Say:\n{B}{LS}{B_}\nOr n", "", []),
        (f"{B}{LS}{B_}</think>\n\n{B}{DONE}{I_}", f"{B}{LS}{B_}", "", [done]),
        (f"Say {RUN}</think>No.", f"Say {RUN}", "No.", []),
        (f"Hm.\n\n{B}{RUN}{CMD}l", f"Hm.\n\n{B}{RUN}{CMD}l", "", []),
        (f"Hm.</think>Done.\n{P_}{I_}{B_}", "Hm.", "Done.", []),
        ("<think>Hm.\n\n</think></think>Yes.</think>", "Hm.\n\n", "Yes.", []),
        ("Hm.</think>One.\n</think>Two.", "Hm.", "One.\nTwo.", []),
        (f"</think>{B}First this.\n{LS}{B_}", "", "First this.", [ls]),
        (f"</think>A.\n\n{B}{LS}{B_}\nB.", "", "A.\n\nB.", [ls]),
        (f"</think>{B}{LS}{RUN}{CMD}pw", "", f"{RUN}{CMD}pw", [ls]),
        (f"</think>Say {RUN}to run.\n\n{B}{LS}", "", f"Say {RUN}to run.", [ls]),
        (f"Hm.</think>A.\n<think>Or.</think>\n{B}{LS}{B_}", "Hm.Or.", "A.", [ls]),
        (f"</think>A. <think>Say {LS}</think>{B}{DONE}{I_}", f"Say {LS}", "A. ", [done]),
        (f"</think>{B}{LS}{B_}<think>And.</think>{B}{DONE}{I_}", "And.", "", [ls, done]),
        (f"</think>A.<think>So.\n\n{B}{LS}{B_}", "So.", "A.", [ls]),
        ("</think><think> opens it.", "", "<think> opens it.", []),
        ("</think>```\n<think>A</think>\n```", "", "```\n<think>A</think>\n```", []),
        (f"After `</think>`, {LS}No.</think>A.", f"After `</think>`, {LS}No.", "A.", []),
        ("Use `ls`</think>`ls` does.", "Use `ls`", "`ls` does.", []),
        (f"```\nA.</think>{LS}```", "```\nA.", f"{LS}```", []),
        (f"```\nA.</think>{LS}", "```\nA.", "", [ls]),
        (f"{RUN}{CMD}</think>{LS}{P_}{I_}", f"{RUN}{CMD}", f"{LS}{P_}{I_}", []),
    ],
)
def test_reasoning_prose_and_calls_are_told_apart(text, reasoning, content, calls):
    assert read(DSML, text, thinking=True) == (real(reasoning), real(content), calls)


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"Say:\n{B}{LS}{B_}", []),
        (f"Say:\n{B}{LS}{B_}</think>", []),
        (f"</think>```\ncode\n{B}{LS}{B_}", []),
        (f"</think>It`s{B}{LS}{B_}", []),
        (f"</think>As in {B}{LS}{B_}", []),
        (f"</think>{B}{RUN}{CMD}ls\n{I_}", []),
        (f"</think>{B}{RUN}{CMD}ls{P_}{I_}and", []),
        (f"</think>{B}{RUN}{CMD}ls{P_}{B}{LS}", []),
        (f"</think>{B}{LS}", [ls]),
        (f"</think>{B}{LS}{B_}\nAnd", [ls]),
    ],
)
def test_a_cut_off_reply_gets_no_benefit_of_the_doubt(text, calls):
    assert read(DSML, text, thinking=True, cut_off=True)[2] == calls
    assert read(DSML, text, thinking=True)[2]


def test_without_tools_or_markup_it_is_all_content():
    text = f"A.\n\n{B}{LS}{B_}"
    assert read(DSML, f"Hm</think>{text}", thinking=True, tools=None) == ("Hm", real(text), [])
    assert read(None, f"Hm</think>{text}") == ("", real(f"Hm</think>{text}"), [])


@pytest.mark.parametrize(
    ("stop", "text", "expected"),
    [
        (["7.5"], "</think>It is 7.", ("", "It is 7.", [])),
        (["7.5"], "</think>It is 7.7.5 or so", ("", "It is 7.", [])),
        (["is"], "It is.</think>So it is.", ("It is.", "So it ", [])),
        (["abcd", "bc", ""], "</think>xabcd", ("", "xa", [])),
        (["\n", "ls"], f"</think>A\n\n{B}{LS}{B_}", ("", "A", [ls])),
        (["A"], f"</think>A\n\n{B}{LS}{B_}", ("", "", [])),
        (["\n"], f"</think>{B}{RUN}", ("", real(f"{B}{RUN}"), [])),
    ],
)
def test_stops_apply_to_the_content_alone(stop, text, expected):
    assert read(DSML, text, thinking=True, stop=stop) == expected


def test_a_stop_is_reported_at_once():
    parser = ReplyParser(None, thinking=False, stop=["END"])
    assert (parser.feed("a EN"), parser.stopped) == ([Content("a ")], None)
    assert (parser.feed("D b"), parser.stopped, parser.finish()) == ([], "END", [])


def test_text_and_arguments_stream_as_they_are_written():
    parser = ReplyParser(DSML, thinking=True, tools=TOOLS, streamed=True)
    assert parser.feed("Hm") == [Reasoning("Hm")]
    assert parser.feed("</think>So") == [Content("So")]
    assert parser.feed(real(f"{B}{RUN}{CMD}"))[-1] == CallArguments('"cmd": "')
    assert parser.feed('a"') == [CallArguments('a\\"')]
    assert parser.feed(real(f"{LS}b")) and parser.feed("c") == [CallArguments("c")]
    assert isinstance(parser.feed(real(f"{P_}{I_}{DONE}"))[-3], CallEnd)


@pytest.mark.parametrize(
    "prose",
    ["Run `ls`", "A ` alone.\n\n", "```\nls\n```\n", "- ```\n  ls\n  ```\n", f"Not `{LS}`. So"],
)
def test_a_call_after_code_streams_at_once(prose):
    events = ReplyParser(DSML, thinking=False, tools=TOOLS).feed(real(f"{prose}{B}{RUN}{CMD}l"))
    assert events[-1] == CallArguments("l")


@pytest.mark.parametrize(
    ("text", "thinking"),
    [
        (f"`{LS[:-1]}` a", False),
        (f"```\n{RUN}{CMD}l", False),
        (f"~~~\nx\n{LS}a", False),
        (f"{LS}a", True),
    ],
)
def test_a_quote_is_held_no_longer_than_it_is_in_doubt(text, thinking):
    events = ReplyParser(DSML, thinking=thinking, tools=TOOLS).feed(real(text))
    assert "".join(event.text for event in events) == real(text)


@pytest.mark.parametrize(
    ("parameters", "text", "value"),
    [
        *(
            ({"properties": {"k": schema}, "$defs": {"Zip": {"type": "string"}}}, text, value)
            for schema, text, value in [
                ({"type": ["string", "null"]}, "null", None),
                ({"type": ["string", "null"]}, "7", "7"),
                ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "7", 7),
                ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "7", "7"),
                ({"enum": ["1", "2"]}, "1", "1"),
                ({"enum": [1, "2"]}, "1", 1),
                ({"type": "string"}, '"quoted"', '"quoted"'),
                ({"type": "boolean"}, "True", True),
                ({"type": "number"}, "NaN", "NaN"),
                ({"type": "number"}, "1e999", sys.float_info.max),
                ({"type": [{}], "anyOf": 3, "enum": 4, "$ref": "#/properties/k"}, "7", 7),
                (None, '["\\ud83d"]', ["?"]),
                (None, "[" * 5000 + "]" * 5000, "[" * 5000 + "]" * 5000),
                (None, "plain", "plain"),
            ]
        ),
        ({"oneOf": [{"properties": {"k": {"type": "string"}}}]}, "90210", "90210"),
        ({"additionalProperties": {"type": "string"}}, "90210", "90210"),
        ("no schema", "7", 7),
    ],
    ids=lambda each: str(each)[:20],
)
def test_values_follow_the_schema(parameters, text, value):
    call = f"<tool_call>f<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>"
    tools = [{"name": "f", "parameters": parameters}]
    assert stream(HY4, [call], tools) == ("", "", [("f", {"k": value})])


ATOMS = {
    DSML: [B, B_, I_, P_, RUN, DONE, CMD, N, LS, '<@invoke name="done"/>', "<@", "</@inv>"],
    HY4: [
        *(
            f"<{s}{tag}>"
            for tag in ("tool_calls", "tool_call", "arg_key", "arg_value")
            for s in ("", "/")
        ),
        *(
            HY_RUN,
            HY_N,
            "<tool_call>done",
            "<tool_call>done</tool_call>",
            "</arg_value></tool_call>",
        ),
    ],
}
PLAIN = ["<think>", "</think>", "\n", "\n\n", " ", "<", ">", "`", '"', "{}", "3", "字", "\\"]
PLAIN += ["\n```\n", "\n~~~", "\n    ", ". "]


@pytest.mark.parametrize("markup", ATOMS, ids=["dsml", "hy4"])
def test_no_reply_raises_or_loses_text_or_depends_on_its_splits(markup):
    rng, called = random.Random(0), 0
    for _ in range(1800):
        atoms = rng.choices([*ATOMS[markup], *PLAIN, *["W"] * 4], k=rng.randrange(14))
        text = real("".join(f"W{i}W" if atom == "W" else atom for i, atom in enumerate(atoms)))
        text = text[: rng.choice([None, rng.randrange(len(text) + 1)])]
        options = {"thinking": rng.random() < 0.3, "stop": rng.choice([(), (), ("3\n", "字<")])}
        options["cut_off"] = rng.random() < 0.2
        whole = stream(markup, [text], **options)
        with contextlib.suppress(AmbiguousCalls):
            assert options["stop"] or stream(markup, [text], **options, streamed=True) == whole
        cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // 3))
        chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert stream(markup, chunks, **options) == whole, text
        if not options["stop"]:
            assert sorted(re.findall(r"W\d+W", str(whole))) == sorted(re.findall(r"W\d+W", text))
        called += bool(whole[2])
    assert called > 100


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("start", ["", B, RUN, RUN + CMD, RUN + N, LS, "a ` b", "```\nx\n"])
def test_the_work_is_linear(monkeypatch, thinking, start):
    """Counts how often the lexemes are looked at."""
    looks = []
    for place, name in enumerate(("kind", "text")):
        monkeypatch.setattr(Lexeme, name, property(lambda s, i=place: looks.append(0) or s[i]))

    def work(unit, times):
        looks.clear()
        parse(DSML, real(start + unit * times), TOOLS, thinking=thinking)
        return len(looks)

    units = [
        P_,
        I_,
        B,
        f"{B_} ",
        "</think>\n",
        f"{P_}x",
        f" {B}x",
        RUN,
        LS,
        f"{P_}{CMD}",
        f"{N}3{P_}",
    ]
    for unit in (*units, f"{B}{LS}{B_}x", f"{B}{LS}{B_}<think>x</think>", f"`{LS}"):
        assert work(unit, 60) < 5 * work(unit, 15), unit
