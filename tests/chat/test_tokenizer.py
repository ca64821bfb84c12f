"""The chat formats as stock mlx-lm meets them, and as checkpoints bring them."""

import json
import random
from pathlib import Path

import pytest
from mlx_lm.generate import TextStateMachine, make_text_state_machine
from mlx_lm.utils import load_tokenizer

from devtools.stand_ins import HY4_TEMPLATE
from devtools.tiny import CONFIGS
from mlx_hyds.chat import dsml, encoding
from mlx_hyds.chat.parser import parse_reply
from mlx_hyds.chat.prompt import chat_prompt, text_prompt
from mlx_hyds.chat.request import ChatRequest
from mlx_hyds.chat.sentences import ENCODER_FILE
from mlx_hyds.errors import ContextOverflow, InputError
from tests.chat.folders import make_folder

HI = [{"role": "user", "content": "Hi"}]
TYPES = {"text": "string", "count": "integer", "options": "object"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}]
CALLS = [
    {"name": "find", "arguments": {"text": '7\n"é" <b> ', "count": 7, "options": {"a": [None]}}},
    {"name": "find", "arguments": {"text": "7"}},
    {"name": "now", "arguments": {}},
]


def spoken(tokenizer, calls):
    """The text that the model would generate to make these calls."""
    options = {"tools": TOOLS, "tokenize": False}
    turn = {"role": "assistant", "reasoning": "Hm <", "content": "On it\n", "tool_calls": calls}
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template([*HI, turn], **options)
    assert whole.startswith(prompt)
    return whole[len(prompt) :].removesuffix(tokenizer.eos_token)


def read(tokenizer, text):
    reply = parse_reply(tokenizer, text, TOOLS)
    calls = [{"name": call["name"], "arguments": call["arguments"]} for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls


def read_as_stock_server(tokenizer, text):
    machine = make_text_state_machine(tokenizer)
    _, segments = TextStateMachine.split(machine.make_state("reasoning"), text)
    reasoning, content, block = (
        "".join(text for state, text in segments if state == wanted)
        for wanted in ("reasoning", "normal", "tool")
    )
    return reasoning, content, tokenizer.tool_parser(block, TOOLS)


@pytest.mark.parametrize("reader", [read, read_as_stock_server])
def test_what_the_template_writes_is_read_back(tokenizer, reader):
    text, block = spoken(tokenizer, CALLS), tokenizer.tool_call_start
    unopened = text.replace(f"{block}\n", "").replace(block, "")
    for variant in (text, unopened, text.replace("｜tool_calls", "｜function_calls")):
        assert reader(tokenizer, variant) == ("Hm <", "On it\n", CALLS)
    unclosed = text.replace(f"{tokenizer.think_end}On it\n", "")
    assert reader(tokenizer, unclosed) == ("Hm <", "", CALLS)


def test_a_reply_cut_short_never_gives_half_a_call(tokenizer):
    text, counts = spoken(tokenizer, CALLS), set()
    for end in range(len(text)):
        calls = read(tokenizer, text[:end])[2]
        assert calls == CALLS[: len(calls)]
        counts.add(len(calls))
    assert counts == {0, 1, 2, 3}


def test_any_string_argument_comes_back_as_it_was_written(tokenizer):
    closers = [dsml.PARAMETER_END, dsml.INVOKE_END, "</arg_value:opensource>", tokenizer.think_end]
    atoms = [*closers, "</tool_call:opensource>", '">', "null", *'\n "{1\\字']
    rng = random.Random(0)
    for _ in range(100):
        value = "".join(rng.choices(atoms, k=rng.randrange(5)))
        calls = [{"name": "find", "arguments": {"text": value, "count": 1}}] * 2
        assert read(tokenizer, spoken(tokenizer, calls))[2] == calls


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


def test_long_text_has_the_same_tokens_in_pieces(real_tokenizer, monkeypatch):
    root = Path(encoding.__file__).parents[1]
    prose = sorted(root.glob("converter/calibrate/passages/[ce][on]*.txt"))
    text = "<｜User｜>".join(path.read_text() for path in [*prose, *sorted(root.glob("chat/*.py"))])
    monkeypatch.setattr(encoding, "_PIECE", 500)
    assert len(text) > 50_000
    for sample in (text, "<｜User｜>" * 700, "天空是蓝色的\u3002" * 400, "f(ab,cd);" * 300):
        tokens = real_tokenizer.encode(sample)
        assert encoding.encode(real_tokenizer, sample, limit=len(tokens)) == tokens


@pytest.mark.parametrize(
    ("word", "limit", "most_read"), [("word ", 2**20, 0), ("a", 2**15, 0), ("字", 50_000, 300_000)]
)
def test_text_that_cannot_fit_is_not_tokenized(real_tokenizer, monkeypatch, word, limit, most_read):
    read, ids = [], encoding._Encoder._ids
    monkeypatch.setattr(encoding._Encoder, "_ids", lambda *a: read.append(len(a[2])) or ids(*a))
    text = word * (6_000_000 // len(word))
    chat = ChatRequest([HI[0] | {"content": text}])
    for build, request in ((text_prompt, text), (chat_prompt, chat)):
        read.clear()
        with pytest.raises(ContextOverflow, match=f"holds {limit:,}"):
            build(real_tokenizer, request, limit=limit)
        assert sum(read) <= most_read


def test_no_control_token_of_the_real_vocabulary_can_be_spelled(real_tokenizer):
    added = real_tokenizer.get_added_vocab()
    text = "".join(token for token in added if "｜" in token or "think" in token)
    tokens = real_tokenizer.apply_chat_template([{"role": "user", "content": text}])
    assert text in real_tokenizer.decode(tokens)
    assert [token for token in tokens if token in added.values()] == [0, 128803, 128804]


def test_a_template_saved_with_a_byte_order_mark(tmp_path):
    template = make_folder(tmp_path, "hy_v4") / "chat_template.jinja"
    expected = load_tokenizer(tmp_path).apply_chat_template(HI)
    template.write_bytes(b"\xef\xbb\xbf" + template.read_bytes().replace(b"\n", b"\r\n"))
    assert load_tokenizer(tmp_path).apply_chat_template(HI) == expected


def test_a_tokenizer_saved_by_stock_tools_keeps_its_format(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    model_type = "deepseek_v4" if "DSML" in tokenizer.tool_call_start else "hy_v4"
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[model_type]))
    saved = load_tokenizer(tmp_path)
    assert saved.apply_chat_template(HI, tools=TOOLS) == tokenizer.apply_chat_template(
        HI, tools=TOOLS
    )
    assert "tool_parser_type" not in (tmp_path / "tokenizer_config.json").read_text()


def test_tools_that_look_for_a_jinja_template_find_the_format(tokenizer, tmp_path):
    """`mlx_lm.evaluate` and the code on mlx-lm's model cards ask in this way."""
    assert tokenizer.chat_template is not None
    tokenizer.chat_template = tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path)
    assert (tmp_path / "chat_template.jinja").exists() != ("DSML" in tokenizer.tool_call_start)


def test_deepseek_without_its_encoder(tmp_path):
    (make_folder(tmp_path, "deepseek_v4") / ENCODER_FILE).unlink()
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config |= {"chat_template_type": "from_a_fork", "tool_parser_type": "from_a_fork"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    plain = load_tokenizer(tmp_path)
    assert "Hi" in plain.apply_chat_template(HI, tokenize=False)
    with pytest.raises(InputError, match=ENCODER_FILE):
        plain.apply_chat_template(HI, tools=TOOLS)


def test_nothing_vanishes_under_a_template_that_someone_added(tmp_path):
    ours = load_tokenizer(make_folder(tmp_path, "deepseek_v4"))
    (tmp_path / "chat_template.jinja").write_text(
        "{{ thinking_mode }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{% if m.role in ('user', 'assistant') %} {{ m.content }}{% endif %}{% endfor %}"
    )
    added = load_tokenizer(tmp_path)
    (tmp_path / ENCODER_FILE).unlink()
    bare = load_tokenizer(tmp_path)
    for each in (added, bare):
        assert each.apply_chat_template(HI, reasoning_effort="none", tokenize=False) == "chat Hi"
        for other in (
            {"role": "assistant", "tool_calls": CALLS},
            {"role": "tool", "content": "Hi"},
        ):
            assert each.apply_chat_template([*HI, other]) == ours.apply_chat_template([*HI, other])
        refused = [{"role": "system", "content": "S"}, *HI]
        assert each.apply_chat_template(refused) == ours.apply_chat_template(refused)
        reasoned = [*HI, {"role": "assistant", "reasoning_content": "Why", "content": "So"}]
        for messages, options in (
            ([HI[0] | {"task": "title"}], {}),
            ([*reasoned, *HI], {"drop_thinking": False}),
            (reasoned, {"continue_final_message": True}),
        ):
            expected = ours.apply_chat_template(messages, tokenize=False, **options)
            assert each.apply_chat_template(messages, tokenize=False, **options) == expected
        assert each.apply_chat_template([*reasoned, *HI], tokenize=False) == "thinking Hi So Hi"
    for options in ({"tools": TOOLS}, {"response_format": SCHEMA}, {"reasoning_effort": "max"}):
        assert added.apply_chat_template(HI, **options) == ours.apply_chat_template(HI, **options)
        with pytest.raises(InputError, match=ENCODER_FILE):
            bare.apply_chat_template(HI, **options)


def test_a_hy4_template_that_knows_no_tools_is_named(tmp_path):
    template = make_folder(tmp_path, "hy_v4") / "chat_template.jinja"
    template.write_text(HY4_TEMPLATE.replace("tool_list() ~", ""))
    tokenizer = load_tokenizer(tmp_path)
    assert "Hi" in tokenizer.apply_chat_template(HI, tokenize=False)
    with pytest.raises(InputError, match=r"leaves out tools: .*chat_template\.jinja"):
        tokenizer.apply_chat_template(HI, tools=TOOLS)


def test_a_base_model_only_continues_text(tmp_path):
    (make_folder(tmp_path, "deepseek_v4", expert_dtype="fp8") / ENCODER_FILE).unlink()
    base = load_tokenizer(tmp_path)
    assert not base.has_chat_template and base.chat_template is None
    assert text_prompt(base, "Hi", limit=9).tokens == base.encode("Hi")
    with pytest.raises(InputError, match="no chat format"):
        chat_prompt(base, ChatRequest(HI), limit=9)
