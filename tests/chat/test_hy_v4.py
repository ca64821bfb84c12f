"""The stand-in does what Hy4's released template does, and our prompts are right all the same."""

from functools import partial

import pytest
from mlx_lm.utils import load_tokenizer

from devtools.stand_ins import HY4_TEMPLATE
from mlx_hyds.tools.demo import SAMPLES
from tests.chat.folders import make_folder
from training.tokenizer import HY4_SAMPLE_TEMPLATE

HI, SAID = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
RUN = {"type": "function", "function": {"name": "run", "strict": True}}
LATE = {"type": "function", "function": {"name": "late", "defer_loading": True}}
CALLS = SAID | {"tool_calls": [{"id": id_, "name": "run", "arguments": {}} for id_ in "abc"]}
FOUND = {"role": "tool", "content": [{"type": "tool_reference", "name": "late"}]}
OPENER = "[assistant:<think>"


@pytest.fixture(scope="module")
def hy4(tmp_path_factory):
    return load_tokenizer(make_folder(tmp_path_factory.mktemp("hy4"), "hy_v4"))


def render(tokenizer, *messages, **options):
    """The prompt, with a turn as `[role:text]`."""
    options = {"tokenize": False, "add_generation_prompt": True} | options
    text = tokenizer.apply_chat_template(list(messages), **options).replace(":opensource", "")
    for token, short in {"hy_start": "[", "hy_middle": ":", "hy_end": "]"}.items():
        text = text.replace(f"<｜{token}｜>", short)
    return text.replace("<｜reasoning_mode｜>reasoning_effort:", "|")


@pytest.fixture
def ours(hy4):
    return partial(render, hy4)


@pytest.fixture
def jinja(hy4):
    return partial(render, hy4._tokenizer)


def results(ids):
    return [{"role": "tool", "tool_call_id": id_, "content": id_} for id_ in ids]


def test_the_sample_differs_only_in_how_it_words_its_tools():
    assert (SAMPLES / "hy_v4/chat_template.jinja").read_text("utf-8") == HY4_SAMPLE_TEMPLATE
    text = render(load_tokenizer(SAMPLES / "hy_v4")._tokenizer, HI, SAID, tools=[RUN, LATE])
    assert text.startswith('[system:Tool: {"type": "function", "function": {"name": "run"}} |')
    assert text.endswith("Yes]")


def test_we_open_a_turn_after_the_assistants(jinja, ours):
    closed = "[system:|high][user:Hi][assistant:<think></think>Yes]"
    assert jinja(HI, SAID) == ours(HI, SAID, add_generation_prompt=False) == closed
    assert ours(HI, SAID) == closed + OPENER
    assert ours(HI, CALLS, enable_thinking=False).endswith(f"</tool_calls>]{OPENER}</think>")


def test_we_open_no_second_turn_where_a_template_opens_one(tmp_path, ours):
    template = make_folder(tmp_path, "hy_v4") / "chat_template.jinja"
    template.write_text(HY4_TEMPLATE.replace("messages[-1].role != 'assistant'", "true"))
    assert render(load_tokenizer(tmp_path), HI, SAID) == ours(HI, SAID)


def test_the_templates_own_switches_are_followed(jinja, ours):
    retry = {"fallback_strategy": "reasoning_toolcall_retry"}
    assert jinja(HI, reasoning_effort="no_think", **retry) == "[system:|high][user:Hi]"
    for each in (jinja, ours):
        assert each(HI, SAID, raw_last_assistant=True).endswith("Hi][assistant:Yes")
        assert each(HI, SAID, **retry).endswith("Yes]")


def test_tools_come_bare_before_the_system_text(jinja, ours):
    expected = '[system:# Tools\n\n<tools>\n{"name": "run"}\n</tools>\n\nS|high][user:Hi]' + OPENER
    for each in (jinja, ours):
        assert each({"role": "system", "content": "S"}, HI, tools=[RUN]) == expected


def test_a_deferred_tool_is_shown_where_it_is_found(jinja, ours):
    shown = '<tool_response><tools>\n{"name": "late"}\n</tools></tool_response>'
    assert shown in jinja(HI, CALLS, FOUND, tools=[RUN, LATE])
    for late in (LATE, LATE["function"]):
        assert ours(HI, tools=[RUN, late]) == jinja(HI, tools=[RUN])
        assert ours(HI, CALLS, FOUND, tools=[RUN, late]) == jinja(
            HI, CALLS, FOUND, tools=[RUN, LATE]
        )


@pytest.mark.parametrize(
    ("given", "by_jinja", "by_us"),
    [("cab", "abc", "abc"), ("ca", "ca", "ac"), ("cbb", "cbb", "bbc"), ("cbac", "cbac", "abcc")],
)
def test_results_stand_in_the_order_of_the_calls(jinja, ours, given, by_jinja, by_us):
    for each, order in ((jinja, by_jinja), (ours, by_us)):
        blocks = "".join(f"<tool_response>{id_}</tool_response>" for id_ in order)
        assert f"[tool:{blocks}]" in each(HI, CALLS, *results(given))


def test_a_later_system_message_keeps_its_place(jinja, ours):
    later = {"role": "system", "content": "S"}
    assert jinja(HI, later) == "[system:|high][user:Hi][system:S]" + OPENER
    assert ours(HI, later) == "[system:|high][user:Hi][user:S]" + OPENER
