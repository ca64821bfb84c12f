"""Replies as mlx-lm's tokenizer and state machine read them, however the stream is cut."""

import json
import random

import pytest
from mlx_lm.utils import load_tokenizer

from devtools.stand_ins import write_chat_files
from devtools.tiny import CONFIGS
from mlx_hyds.chat import dsml, hy_v4
from mlx_hyds.chat.sentences import ENCODER_FILE
from mlx_hyds.errors import InputError
from mlx_hyds.tools.conversation.reply import Reply, ReplyReader

HI = [{"role": "user", "content": "Hi"}]
TYPES = {"text": "string", "count": "integer", "options": "object"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}]
CALLS = [
    {"name": "find", "arguments": {"text": '7\n"é" <b> ', "count": 7, "options": {"a": [None]}}},
    {"name": "find", "arguments": {"text": "7"}},
    {"name": "now", "arguments": {}},
]


def make_folder(folder, model_type, **config):
    write_chat_files(folder, model_type)
    (folder / "config.json").write_text(json.dumps(CONFIGS[model_type] | config))
    return folder


@pytest.fixture(scope="module", params=CONFIGS)
def tokenizer(request, tmp_path_factory):
    return load_tokenizer(make_folder(tmp_path_factory.mktemp("tokenizer"), request.param))


def spoken(tokenizer, calls, **options):
    """A prompt, and the text that the model would generate after it."""
    options |= {"tools": TOOLS, "tokenize": False}
    turn = {"role": "assistant", "reasoning": "Hm <", "content": "On it\n", "tool_calls": calls}
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template([*HI, turn], **options)
    assert whole.startswith(prompt)
    return tokenizer.encode_text(prompt), whole[len(prompt) :].removesuffix(tokenizer.eos_token)


def read(tokenizer, prompt, chunks):
    reader, reply = ReplyReader(tokenizer, prompt, TOOLS), Reply()
    pieces = [piece for chunk in chunks for piece in reader.feed(chunk)] + reader.finish(reply)
    assert "".join(piece.text for piece in pieces) == reply.reasoning + reply.content
    calls = [{"name": call["name"], "arguments": call["arguments"]} for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls


def every_cut(text):
    return [list(text), *([text[:i], text[i:]] for i in range(len(text)))]


@pytest.mark.parametrize("thinking", [True, False])
def test_split_at_every_character(tokenizer, thinking):
    prompt, text = spoken(tokenizer, CALLS, enable_thinking=thinking)
    for chunks in every_cut(text):
        assert read(tokenizer, prompt, chunks) == ("Hm <" * thinking, "On it\n", CALLS)


def test_a_call_straight_out_of_the_reasoning(tokenizer):
    prompt, text = spoken(tokenizer, CALLS)
    for chunks in every_cut(text.replace(tokenizer.think_end + "On it\n", "")):
        assert read(tokenizer, prompt, chunks) == ("Hm <", "", CALLS)


def test_a_reply_cut_short_never_gives_half_a_call(tokenizer):
    prompt, text = spoken(tokenizer, CALLS)
    counts = set()
    for end in range(len(text)):
        _, _, calls = read(tokenizer, prompt, [text[:end]])
        assert calls == CALLS[: len(calls)]
        counts.add(len(calls))
    assert counts == {0, 1, 2, 3}


def test_any_string_argument_comes_back_as_it_was_written(tokenizer):
    closers = [dsml.PARAMETER_END, dsml.INVOKE_END, "</arg_value:opensource>", tokenizer.think_end]
    atoms = [
        *closers,
        "</tool_call:opensource>",
        "\n",
        " ",
        '"',
        '">',
        "{",
        "null",
        "1",
        "\\",
        "字",
    ]
    rng = random.Random(0)
    for _ in range(100):
        value = "".join(rng.choices(atoms, k=rng.randrange(5)))
        calls = [{"name": "find", "arguments": {"text": value, "count": 1}}] * 2
        prompt, text = spoken(tokenizer, calls)
        assert read(tokenizer, prompt, [text])[2] == calls


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "number"}, "NaN", "NaN"),
        (None, "[1]", [1]),
        (None, "plain", "plain"),
    ],
)
def test_hy4_values_follow_the_schema(schema, text, value):
    tools = [{"name": "f", "parameters": {"properties": {"k": schema}}}]
    call = f"<tool_call:x>f<arg_key:x>k</arg_key:x><arg_value:x>{text}</arg_value:x></tool_call:x>"
    parsed = hy_v4.markup(["<think>", "<think:x>"]).parse_calls(call, tools)
    assert parsed == [{"name": "f", "arguments": {"k": value}}]


def test_every_effort_name_is_accepted(tokenizer):
    for effort in (None, "none", "no_think", "minimal", "low", "medium", "high", "xhigh", "max"):
        text = tokenizer.apply_chat_template(
            HI, reasoning_effort=effort, add_generation_prompt=True, tokenize=False
        )
        thinking = effort not in ("none", "no_think")
        assert text.endswith(tokenizer.think_start if thinking else tokenizer.think_end)


def test_a_response_format_reaches_the_prompt(tokenizer):
    text = tokenizer.apply_chat_template(HI, response_format={"type": "array"}, tokenize=False)
    assert '{"type": "array"}' in text


def test_template_syntax_and_control_tokens_in_a_message_stay_text(tokenizer):
    def prompt(text):
        return tokenizer.apply_chat_template([{"role": "user", "content": text}])

    odd = f"{{{{ 1 }}}} {{% if %}} {{0}} {tokenizer.eos_token}{tokenizer.bos_token}"
    assert odd in tokenizer.decode(prompt(odd))
    for control in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        assert prompt(odd).count(control) == prompt("Hi").count(control)


@pytest.mark.parametrize("role", ["user", "tool"])
def test_no_tag_of_the_format_can_be_spelled_in_a_message(tokenizer, role):
    def tags(text):
        prompt = tokenizer.apply_chat_template([*HI, {"role": role, "content": text}])
        assert text in tokenizer.decode(prompt)
        return [token for token in prompt if token in added.values()]

    added = tokenizer.get_added_vocab()
    assert tags("".join(added)) == tags("Hi")


def test_an_answer_may_name_the_think_tags(tokenizer):
    prompt, _ = spoken(tokenizer, [])
    answer = f"Strip {tokenizer.think_start}, then {tokenizer.think_end}."
    assert read(tokenizer, prompt, f"Hm{tokenizer.think_end}{answer}") == ("Hm", answer, [])


def test_a_template_saved_with_a_byte_order_mark(tmp_path):
    template = make_folder(tmp_path, "hy_v4") / "chat_template.jinja"
    expected = load_tokenizer(tmp_path).apply_chat_template(HI)
    template.write_bytes(b"\xef\xbb\xbf" + template.read_bytes().replace(b"\n", b"\r\n"))
    assert load_tokenizer(tmp_path).apply_chat_template(HI) == expected


def test_half_an_emoji_is_tolerated(tokenizer):
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "a\ud83d"}])
    assert "a?" in tokenizer.decode(prompt)


def test_a_tokenizer_saved_by_stock_tools_keeps_its_format(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    model_type = "hy_v4" if tokenizer.chat_template else "deepseek_v4"
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[model_type]))
    assert spoken(load_tokenizer(tmp_path), CALLS) == spoken(tokenizer, CALLS)
    assert "tool_parser_type" not in (tmp_path / "tokenizer_config.json").read_text()


def test_deepseek_without_its_encoder(tmp_path):
    (make_folder(tmp_path, "deepseek_v4") / ENCODER_FILE).unlink()
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config |= {"chat_template_type": "from_a_fork", "tool_parser_type": "from_a_fork"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    plain = load_tokenizer(tmp_path)
    assert "Hi" in plain.apply_chat_template(HI, tokenize=False)
    with pytest.raises(InputError, match=ENCODER_FILE):
        plain.apply_chat_template(HI, tools=TOOLS)

    (tmp_path / "chat_template.jinja").write_text("{{ thinking_mode }} {{ messages[0].content }}")
    own = load_tokenizer(tmp_path)
    assert own.apply_chat_template(HI, reasoning_effort="none", tokenize=False) == "chat Hi"


def test_a_base_model_has_no_chat_format(tmp_path):
    (make_folder(tmp_path, "deepseek_v4", expert_dtype="fp8") / ENCODER_FILE).unlink()
    assert not load_tokenizer(tmp_path).has_chat_template
