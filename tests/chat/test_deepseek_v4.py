import json
from pathlib import Path

import pytest

from devtools.stand_ins import ENCODER
from mlx_hyds.chat import sentences
from mlx_hyds.chat.deepseek_v4 import ASSISTANT, BOS, EOS, FAMILY, USER, Template
from mlx_hyds.chat.dsml import MARKUP
from mlx_hyds.chat.formats import ChatFormat
from mlx_hyds.errors import InputError

RELEASE = Path(__file__).parents[3] / "shared/releases/deepseek-v4"
needs_release = pytest.mark.skipif(not RELEASE.exists(), reason="needs the release's test cases")
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]


def sentences_of(source):
    return sentences.read({sentences.ENCODER_FILE: source.encode()}.get)


def from_encoder(source):
    return ChatFormat(Template(sentences_of(source)), MARKUP, USER).apply


def release_file(name):
    return (RELEASE / name).read_bytes().decode()


def released(version):
    fixed = json.loads(release_file("common/prompt_constants.json"))
    efforts = fixed[f"effort_prefix_{version}"]
    literals = {
        "TOOLS_TEMPLATE": fixed["tools_prefix"] + "{tool_schemas}" + fixed["tools_suffix"],
        "response_format_template": fixed["response_format_prefix"] + "{schema}",
    }
    if version == "preview":
        literals["REASONING_EFFORT_MAX"] = efforts["max"]
    else:
        literals |= {"REASONING_EFFORT_PROMPTS": efforts, "DEFAULT_REASONING_EFFORT": "low"}
    return from_encoder("\n".join(f"{name} = {value!r}" for name, value in literals.items()))


@pytest.fixture
def template():
    return from_encoder(ENCODER)


@needs_release
@pytest.mark.parametrize("version", ["preview", "0731"])
@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_official_cases_byte_for_byte(version, number):
    case = json.loads(release_file(f"encoding-tests/test_input_{number}.json"))
    case = case if isinstance(case, dict) else {"messages": case}
    text = released(version)(**case, enable_thinking=number != 4)
    assert text == release_file(f"encoding-tests/test_output_{number}.txt")


@needs_release
@pytest.mark.parametrize("version", ["preview", "0731"])
def test_further_cases_byte_for_byte(version):
    cases = json.loads(release_file("encoding-tests/extra_cases.json"))
    assert cases
    for case in cases:
        text = released(version)(case["messages"], add_generation_prompt=True, **case["options"])
        assert text == case.get(f"expected_{version}", case["expected_0731"]), case["name"]


@pytest.mark.parametrize(
    ("options", "prefix", "opener"),
    [
        ({}, "", "<think>"),
        ({"reasoning_effort": "medium"}, "", "<think>"),
        ({"reasoning_effort": "high"}, "Think well. ", "<think>"),
        ({"reasoning_effort": "xhigh"}, "Think best. ", "<think>"),
        ({"reasoning_effort": "none"}, "", "</think>"),
        ({"reasoning_effort": "max", "enable_thinking": False}, "", "</think>"),
        ({"thinking_mode": "chat", "enable_thinking": True}, "", "</think>"),
    ],
)
def test_effort(template, options, prefix, opener):
    text = template(HI, add_generation_prompt=True, **options)
    assert text == f"{BOS}{prefix}{USER}Hi{ASSISTANT}{opener}"


@pytest.mark.parametrize("spelling", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("arguments", ['{"a": "x", "n": 1}', {"a": "x", "n": 1}])
def test_a_tool_round_in_every_spelling(template, spelling, arguments):
    call = {"id": "1", "function": {"name": "now", "arguments": arguments}}
    reply = {"role": "assistant", "content": None, spelling: "Hm", "tool_calls": [call]}
    result = {"role": "tool", "content": [{"type": "text", "text": "noon"}]}
    assert template([*HI, reply, result], tools=TOOLS, add_generation_prompt=True) == (
        f'{BOS}\n\nCall <｜DSML｜tool_calls> after </think>:\n{{"name": "now"}}\n'
        f"{USER}Hi{ASSISTANT}<think>Hm</think>\n\n<｜DSML｜tool_calls>\n"
        '<｜DSML｜invoke name="now">\n'
        '<｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="n" string="false">1</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜tool_calls>{EOS}"
        f"{USER}<tool_result>noon</tool_result>{ASSISTANT}<think>"
    )


def test_old_reasoning_is_dropped_and_the_messages_are_left_alone(template):
    messages = [*HI, {"role": "assistant", "content": "Yo", "reasoning": "Hm"}, *HI]
    before = json.dumps(messages)
    text = template(messages, response_format={"type": "json_object"}, add_generation_prompt=True)
    assert text == (
        f'{BOS}\n\nShape: {{"type": "json_object"}}'
        f"{USER}Hi{ASSISTANT}</think>Yo{EOS}{USER}Hi{ASSISTANT}<think>"
    )
    assert json.dumps(messages) == before


def test_a_continued_message_is_left_open(template):
    assert template(HI, continue_final_message=True) == f"{BOS}{USER}Hi"
    begun = [*HI, {"role": "assistant", "content": "So"}]
    assert template(begun, continue_final_message=True).endswith("<think></think>So")


def test_template_syntax_stays_text(template):
    odd = "{0} {tool_schemas} {{ x }} {% if %} \\1"
    messages = [{"role": "system", "content": odd}, {"role": "user", "content": odd}]
    text = template(messages, tools=[{"name": odd[:-3]}], response_format=odd[:-3])
    assert (text.count(odd), text.count(odd[:-3])) == (2, 4)


@pytest.mark.parametrize(
    "options", [{"tools": TOOLS}, {"reasoning_effort": "max"}, {"response_format": {"a": 1}}]
)
def test_without_the_encoder_only_ordinary_chat_works(options):
    assert Template(None)(HI) == f"{BOS}{USER}Hi{ASSISTANT}"
    with pytest.raises(InputError, match=sentences.ENCODER_FILE):
        Template(None)(HI, **options)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "no messages"),
        (["Hi"], {}, "needs a role"),
        ([{"role": "robot"}], {}, "no role called 'robot'"),
        ([{"role": "user", "content": [7]}], {}, "must be text"),
        ([{"role": "user", "tool_calls": [{"name": "f"}]}], {}, "only the assistant"),
        (HI, {"reasoning_effort": "huge"}, "one of none"),
        (HI, {"enable_thinking": "false"}, "true or false"),
        (HI, {"tools": [{"type": "web_search"}]}, "function name"),
    ],
)
def test_bad_input_is_named(template, messages, options, cause):
    with pytest.raises(InputError, match=cause):
        template(messages, **options)


def test_sentences_survive_json_and_windows_line_ends():
    saved = b"\xef\xbb\xbf" + ENCODER.replace("\n", "\r\n").encode()
    additions = FAMILY.tokenizer_additions({sentences.ENCODER_FILE: saved}.get)
    stored = json.loads(json.dumps(additions))[sentences.CONFIG_KEY]
    assert sentences.PromptStrings.from_config(stored) == sentences_of(ENCODER)
    assert FAMILY.tokenizer_additions({}.get) == {}
    with pytest.raises(InputError, match="another mlx_hyds"):
        sentences.PromptStrings.from_config({**stored, "version": 2})


@pytest.mark.parametrize(
    "line",
    [
        "def (",
        "TOOLS_TEMPLATE = input()",
        "TOOLS_TEMPLATE = 3",
        "TOOLS_TEMPLATE = '{unknown}'",
        "response_format_template = '{'",
        "REASONING_EFFORT_PROMPTS = {'low': ''}",
        "DEFAULT_REASONING_EFFORT = 'some'",
    ],
)
def test_an_unreadable_encoder_is_named(line):
    with pytest.raises(InputError, match=sentences.ENCODER_FILE):
        from_encoder(ENCODER + line)
