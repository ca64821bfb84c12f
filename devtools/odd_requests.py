"""Requests for every API with every field filled in, and ways to spoil one field at a time."""

import copy

from mlx_hyds.tools.demo import WEATHER_TOOL

FUNCTION = WEATHER_TOOL["function"]
SCHEMA = FUNCTION["parameters"]
COMMON = {"model": "any", "stream": False, "temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1}
COMPLETION = {
    **COMMON,
    "max_tokens": 2,
    "max_completion_tokens": 2,
    "n": 1,
    "seed": 1,
    "stop": ["x"],
    "stream_options": {"include_usage": True},
    "logit_bias": {"7": 1},
    "top_logprobs": 2,
    **{f"{kind}_penalty": 1.1 for kind in ("repetition", "presence", "frequency")},
    **{f"{kind}_context_size": 5 for kind in ("repetition", "presence", "frequency")},
    "xtc_probability": 0.5,
    "xtc_threshold": 0.1,
}
CALL = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
HELLO = [{"type": "text", "text": "Hello"}]

FULL_REQUESTS = {
    "/v1/completions": {**COMPLETION, "prompt": ["Hi", [7, 8]], "echo": True, "logprobs": 1},
    "/v1/chat/completions": {
        **COMPLETION,
        "messages": [
            {
                "role": "system",
                "content": "Hi",
                "tools": [WEATHER_TOOL],
                "response_format": {"a": 1},
            },
            {"role": "user", "content": HELLO, "task": "title"},
            {"role": "assistant", "reasoning": "Hm", "tool_calls": [{"id": "a", "function": CALL}]},
            {"role": "tool", "tool_call_id": "a", "content": "snowy"},
        ],
        "tools": [
            {"type": "function", "function": {**FUNCTION, "description": "", "strict": True}}
        ],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "parallel_tool_calls": True,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}, "strict": False}},
        "logprobs": True,
        "reasoning_effort": "low",
        "reasoning": {"enabled": True, "effort": "low"},
        "thinking": {"type": "enabled"},
        "enable_thinking": True,
        "chat_template_kwargs": {
            "thinking": True,
            "reasoning_effort": "low",
            "drop_thinking": True,
        },
        "continue_final_message": False,
    },
    "/v1/messages": {
        **COMMON,
        "max_tokens": 2,
        "system": HELLO,
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "text", "data": "a"}}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {
                        "type": "tool_use",
                        "id": "a",
                        "name": "get_weather",
                        "input": {"city": "Oslo"},
                    },
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": HELLO}],
            },
        ],
        "stop_sequences": ["x"],
        "tools": [{"name": "get_weather", "description": "", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low", "format": {"schema": {}}},
    },
    "/v1/responses": {
        **COMMON,
        "max_output_tokens": 2,
        "instructions": "Hi",
        "input": [
            {"type": "message", "role": "user", "content": HELLO},
            {"type": "reasoning", "summary": HELLO, "content": HELLO},
            {"type": "function_call", "call_id": "a", "namespace": "b", **CALL},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "text"},
            {"type": "function_call_output", "call_id": "a", "output": "snowy"},
        ],
        "tools": [
            {"type": "namespace", "name": "b", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "patch", "format": {"definition": "start: /.+/"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "patch"}]},
        "parallel_tool_calls": True,
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", "schema": {}, "strict": False}},
        "metadata": {"a": "b"},
        "previous_response_id": None,
    },
}


def _nested(depth):
    return {"properties": {"a": _nested(depth - 1)}} if depth else {}


NUMBERS = [0, -1, -2, 1e-320, 1e38, -1e308, 2**31, 2**63, 10**400, float("nan"), float("inf")]
OTHERS = [None, True, False, "", "7", "\ud83d", "\0", "<think>", [], [None], [[]], [7], ["a"], {}]
ODD_VALUES = [*NUMBERS, *OTHERS, {"type": []}, {"\ud83d": 1}, [{}], _nested(60), _nested(200)]


def places(value, path=()):
    """The path to every field and item inside a JSON value."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def spoiled(body, place, value):
    """A copy of the body with another value at that place."""
    parent = body = copy.deepcopy(body)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    return body
