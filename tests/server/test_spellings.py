"""Other spellings of a request, which must reach the engine as the usual one does."""

import pytest

from tests.server.serving import Verdict, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SCHEMA = Verdict.model_json_schema()
FORMAT = {"type": "json_schema", "schema": SCHEMA}
USUAL_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}


def document(**source):
    return {"messages": user([{"type": "document", "source": source}])}


def tool_use(arguments, **result):
    call = {"type": "tool_use", "id": "1", "name": "run", "input": arguments}
    results = user([{"type": "tool_result", "tool_use_id": "1", **result}])
    return {"messages": [*user("Hi"), {"role": "assistant", "content": [call]}, *results]}


def function_output(output):
    return {"input": [{"type": "function_call_output", "call_id": "1", "output": output}]}


@pytest.mark.parametrize(
    ("path", "other", "usual"),
    [
        (CHAT, {"response_format": FORMAT}, USUAL_FORMAT),
        (CHAT, {"response_format": FORMAT | {"type": "json_object"}}, USUAL_FORMAT),
        (CHAT, {"thinking": False}, {"reasoning_effort": "none"}),
        (MESSAGES, {"output_format": FORMAT}, {"output_config": {"format": FORMAT}}),
        (MESSAGES, document(type="content", content=["Hi"]), document(type="text", data="Hi")),
        (MESSAGES, tool_use('{"a'), tool_use({"arguments": '{"a'})),
        (MESSAGES, tool_use({}, is_error=True), tool_use({}, content="[the tool failed]")),
        (
            MESSAGES,
            tool_use({}, content=[{"type": "tool_reference", "tool_name": "read"}]),
            tool_use({}, content="read"),
        ),
        (RESPONSES, function_output({"ok": True}), function_output('{"ok": true}')),
    ],
)
def test_another_spelling_gives_the_same_prompt_and_grammar(served, path, other, usual):
    def submitted(fields):
        response = served.post(
            path, fields if path == RESPONSES else {"messages": user("Hi"), **fields}
        )
        assert response.status_code == 200, response.text
        return served.engine.prompt, served.engine.request.grammar

    assert submitted(other) == submitted(usual)
