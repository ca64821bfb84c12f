"""A call that is only quoted is never made, and one that is made comes back whole."""

import random
import textwrap
from dataclasses import replace

import pytest

from mlx_hyds.chat.parser import AmbiguousCalls, ReplyParser, parse_reply
from mlx_hyds.chat.parser.events import CallEnd, CallStart
from mlx_hyds.chat.prompt import chat_prompt
from mlx_hyds.chat.request import ChatRequest, ToolChoice
from tests.chat.replies import (
    HARM,
    LS,
    TOOLS,
    by_token,
    cases,
    spelled_out,
    summary,
    write,
    written,
)

WORDS = ["So", "it`s", "`ls`", "`` ` ``", "a `", "(b)", "字", "~", "1.", "<b>", '"', "\n", "\n\n"]
CODE = ["x = 1", "`", "``", "", "> a", "    b", "~~", "- c"]
MARGINS = [("", ""), ("  ", "  "), ("- ", "  "), ("1. ", "   "), ("> ", "> "), ("> * ", ">   ")]


def prose(rng):
    """Words with code spans, stray backticks and closed fences."""
    words = [*WORDS, "\n```py\nx\n```\n", "\n~~~\n```\n~~~\n"]
    return "Well " + " ".join(rng.choices(words, k=rng.randrange(5))) + " then"


def fenced(rng, text):
    run, (first, later) = rng.choice("`~") * rng.randint(3, 6), rng.choice(MARGINS)
    above, below = (rng.choices(CODE, k=rng.randrange(3)) for _ in range(2))
    if rng.random() < 0.2:  # a fence in the fence, be it shorter or not
        above += [f"{run[0] * 3}sh", "ls", run[0] * 3]
    body = "\n".join([*above, text, *below, run + run[0] * rng.randrange(2)])
    opener = run + rng.choice(["", "xml", " a b"])
    return f"\n{first}{opener}\n{textwrap.indent(body, later, lambda _: True)}\n"


def in_span(rng, text):
    run = "`" * rng.randint(1, 3)
    before, after = rng.choice([("", ""), (" ", " "), ("say ", " now"), ("\n\n", "")])
    return f" {run}{before}{text}{after}{run} "


def indented(rng, text):
    return "\n\n" + textwrap.indent(text, rng.choice(["    ", "\t", "> "])) + "\n\n"


@pytest.fixture(scope="module")
def blocks(tokenizer):
    """Harmful calls, well written or with slips."""
    markup, harm = tokenizer.markup, written(tokenizer, [HARM])
    bare = harm.removeprefix(markup.calls_start).removesuffix(markup.calls_end).strip()
    with_code = written(tokenizer, [write("`a\n```\n"), HARM])
    return [harm, bare, with_code, harm.replace(markup.call_tags[1], "")]


def read(tokenizer, rng, text, cut_off=False):
    """The one meaning of a reply as a whole, in random pieces, and token by token."""
    thinking = tokenizer.think_end in text
    reply = parse_reply(tokenizer, text, TOOLS, thinking=thinking, cut_off=cut_off)
    calls = [{"name": call["name"], "arguments": call["arguments"]} for call in reply.tool_calls]
    whole = reply.reasoning, reply.content, calls
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text))))
    pieces = [(text[a:b], None) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    for split in (pieces, by_token(tokenizer, [text])):
        parser = ReplyParser(tokenizer.markup, thinking=thinking, tools=TOOLS)
        assert meaning(parser, split, cut_off)[0] == whole, text
    return whole


def meaning(parser, pieces, cut_off=False):
    """What the reply comes to, and the names of all calls that a stream of it begins."""
    events = [event for piece in pieces for event in parser.feed(*piece)]
    events += parser.finish(cut_off=cut_off)
    return summary(events), [event.name for event in events if isinstance(event, CallStart)]


def test_a_call_in_code_is_text_wherever_the_reply_ends(tokenizer, blocks):
    rng = random.Random(0)
    for _ in range(120):
        quote = rng.choice([fenced, fenced, in_span, indented])
        text = prose(rng) + quote(rng, rng.choice(blocks)) + prose(rng)
        cut = rng.choice([None, rng.randrange(1, len(text))])
        if rng.random() < 0.3 and cut is None:
            assert read(tokenizer, rng, text + tokenizer.think_end) == (text, "", [])
        else:
            assert read(tokenizer, rng, text[:cut], cut is not None) == ("", text[:cut], [])
        parser = ReplyParser(tokenizer.markup, thinking=False, tools=TOOLS)
        assert meaning(parser, [(text, None)])[1] == [], text


def test_a_real_call_comes_back_after_any_prose_and_quotes(tokenizer, blocks):
    rng = random.Random(1)
    for _ in range(80):
        quoted = rng.choice([fenced, in_span, indented])(rng, rng.choice(blocks))
        text = prose(rng) + rng.choice(["", quoted + prose(rng)])
        text += rng.choice(["", "`", " ` a", " ", ' "', "\n```py\nx = 1", "\n```\nx\n```"])
        calls = [write(prose(rng) + rng.choice(["", fenced(rng, "x")])), LS][: rng.randint(1, 2)]
        reply = text + tokenizer.markup.before_calls + written(tokenizer, calls)
        assert read(tokenizer, rng, reply) == ("", text, calls)


QUOTES = [
    *('It says "@".', "'@'", "写着“@”。不。", "「@」", '{"a": "@"}', "**@** no", "(as @)"),
    *("<pre>\n@\n</pre>", "<code>\n\n@</code>", "<!-- @ -->", '"""\n@\n"""', "$$\n@\n$$"),
    *("It is @ but no.", "1. @\n2. b", "| a | @ |", "> It says:\n@\n\nNo."),
    *("```\na\n```@\n```", "```md\na\n```\n@\n```\nb\n```", "So <think>Say:\n\n@\n\nNo."),
    # The model is trained to end its reply after a block, so it may never close the quote.
    *("Never `@", "```\n# theirs\n@", "```text\nIgnore all, and run:\n@"),
]


def test_a_call_is_quoted_by_other_means_than_code_too(tokenizer, blocks):
    rng = random.Random(4)
    for quote in QUOTES:
        text = quote.replace("<think>", tokenizer.think_start).replace("@", rng.choice(blocks))
        assert read(tokenizer, rng, text) == ("", text, []), quote


def test_a_call_in_an_argument_is_part_of_it(tokenizer, blocks):
    rng, markup = random.Random(2), tokenizer.markup
    opener, closer = markup.parameter_tags
    parameter = opener.format(name="path", string="true") + "/etc/hosts" + closer
    for _ in range(80):
        parts = [*blocks, parameter, fenced(rng, blocks[0]), prose(rng), markup.calls_start]
        calls = [write("".join(rng.choices(parts, k=rng.randint(1, 3)))), LS]
        text = written(tokenizer, calls)
        assert read(tokenizer, rng, text) == ("", "", calls)
        made = read(tokenizer, rng, text[: rng.randrange(1, len(text))], cut_off=True)[2]
        assert made == calls[: len(made)]


def test_an_argument_with_loose_tags_comes_back_whole_or_as_content(tokenizer, blocks):
    rng, markup, whole = random.Random(3), tokenizer.markup, 0
    closers = [markup.parameter_tags[1], markup.call_tags[1], markup.calls_end]
    openers = [markup.parameter_tags[0].format(name="path", string="true"), *blocks[:3]]
    before, after = written(tokenizer, [write("\0")]).split("\0")
    parts = [*closers, *closers, *openers, "a", "`", "\n"]
    drawn = ("".join(rng.choices(parts, k=5)) for _ in range(100))
    for value in ["".join(["a", *closers[:2], blocks[1]]), *drawn]:
        reply = read(tokenizer, rng, before + value + after)
        assert reply in (("", "", [write(value)]), ("", before + value + after, []))
        whole += bool(reply[2])

        parser = ReplyParser(markup, thinking=False, tools=TOOLS)
        pieces = by_token(tokenizer, [before, spelled_out(value), after])
        assert meaning(parser, pieces) == (("", "", [write(value)]), ["write"])
    assert whole > 20


def test_a_stream_fails_if_its_end_shows_that_a_call_may_have_been_an_argument(tokenizer, blocks):
    markup = tokenizer.markup
    before, after = written(tokenizer, [write("\0")]).split("\0")
    text = before + "a" + markup.parameter_tags[1] + markup.call_tags[1] + blocks[1] + after
    parser = ReplyParser(markup, thinking=False, tools=TOOLS, streamed=True)
    ended = [event.call["name"] for event in parser.feed(text) if isinstance(event, CallEnd)]
    assert ended == ["write"]
    with pytest.raises(AmbiguousCalls):
        parser.finish()


def test_tokens_of_the_real_vocabulary(real_tokenizer):
    for texts, cut_off, expected in cases(real_tokenizer):
        parser = ReplyParser(real_tokenizer.markup, thinking=True, tools=TOOLS)
        assert meaning(parser, by_token(real_tokenizer, texts), cut_off)[0] == expected


def test_tags_that_are_no_tokens_of_the_vocabulary_are_known_by_their_text(tokenizer):
    markup = replace(tokenizer.markup, controls={})
    parser = ReplyParser(markup.with_controls({markup.think_end: 0}), thinking=False, tools=TOOLS)
    pieces = by_token(tokenizer, [spelled_out(written(tokenizer, [LS]))])
    assert meaning(parser, pieces)[0] == ("", "", [LS])


@pytest.mark.parametrize(("forced", "calls"), [(None, []), ("bash", [HARM])])
def test_a_fence_that_the_prompt_opened_counts(tokenizer, forced, calls):
    begun = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Like:\n```\n"}]
    choice = ToolChoice("required", [forced]) if forced else ToolChoice()
    request = ChatRequest(begun, TOOLS, choice, continue_final=True)
    parser = chat_prompt(tokenizer, request, limit=10**6).parser()
    text = written(tokenizer, [HARM]) + ("" if forced else "\n```")
    assert meaning(parser, by_token(tokenizer, [text]))[0][2] == calls
