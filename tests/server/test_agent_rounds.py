"""Four rounds in the shape of each agent's requests, against the real engine's prefix cache.

Codex's and OpenCode's shapes are as they were captured, and Claude Code's is from its
documentation for gateways. All the words are ours.
"""

from unittest import mock

import anthropic
import pytest

from mlx_hyds.engine.events import Token
from mlx_hyds.tools.demo import WEATHER_TOOL
from tests.server.serving import DIRECT, PATIENCE, cached

TOOL = WEATHER_TOOL["function"]
MAX_TOKENS = 100
SYSTEM = ["Be brief.", "Be kind."]
QUESTIONS = ["What is the weather in Paris?", "What is the weather in Oslo?"]


def codex(served):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [message("developer", text) for text in SYSTEM]
    for question in QUESTIONS:
        items.append(message("user", question))
        for _ in range(2):
            with served.openai.responses.stream(
                model="local",
                input=items,
                tools=[{"type": "function", "strict": False, **TOOL}, {"type": "web_search"}],
                reasoning={"summary": "auto"},
                store=False,
                max_output_tokens=MAX_TOKENS,
                include=["reasoning.encrypted_content"],
                prompt_cache_key="session",
                extra_body={"client_metadata": {"turn_id": str(len(items))}},
            ) as stream:
                response = stream.get_final_response()
            yield response.usage.input_tokens_details.cached_tokens
            items += [item.model_dump(exclude_none=True) for item in response.output]
            items += [
                {"type": "function_call_output", "call_id": item.call_id, "output": "rainy"}
                for item in response.output
                if item.type == "function_call"
            ]


def opencode(served):
    messages = [{"role": "system", "content": "\n".join(SYSTEM)}]
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        for _ in range(2):
            with served.openai.chat.completions.stream(
                model="local",
                messages=messages,
                tools=[WEATHER_TOOL],
                max_tokens=MAX_TOKENS,
                stream_options={"include_usage": True},
            ) as stream:
                completion = stream.get_final_completion()
            yield cached(completion)
            reply = completion.choices[0].message
            calls = [call.model_dump(exclude_none=True) for call in reply.tool_calls or ()]
            said = {"content": reply.content or "", "reasoning_content": reply.reasoning}
            messages.append({"role": "assistant", **said, "tool_calls": calls})
            messages += [
                {"role": "tool", "tool_call_id": c["id"], "content": "rainy"} for c in calls
            ]


def claude_code(served):
    """Its first system block changes in each request, and `cache_control` moves to the end."""
    http = anthropic.DefaultHttpxClient(**DIRECT)
    client = anthropic.Anthropic(
        base_url=served.root, auth_token="none", timeout=PATIENCE, http_client=http
    )
    messages = []
    for question in QUESTIONS:
        blocks = [{"type": "text", "text": question}]
        for _ in range(2):
            header = f"x-anthropic-billing-header: cc_version=2.1; cch={len(messages):05x};"
            marked = [block | {"cache_control": {"type": "ephemeral"}} for block in blocks]
            with client.beta.messages.stream(
                model="local",
                system=[{"type": "text", "text": text} for text in (header, *SYSTEM)],
                messages=[*messages, {"role": "user", "content": marked}],
                tools=[{"name": TOOL["name"], "input_schema": TOOL["parameters"]}],
                thinking={"type": "adaptive"},
                max_tokens=MAX_TOKENS,
                metadata={"user_id": "session"},
            ) as stream:
                reply = stream.get_final_message()
            yield reply.usage.cache_read_input_tokens
            messages.append({"role": "user", "content": blocks})
            messages.append({"role": "assistant", "content": reply.content})
            blocks = [
                {"type": "tool_result", "tool_use_id": block.id, "content": "rainy"}
                for block in reply.content
                if block.type == "tool_use"
            ]


@pytest.mark.parametrize(
    ("sample", "agent"),
    [("deepseek_v4", codex), ("deepseek_v4", claude_code), ("hy_v4", opencode)],
    indirect=["sample"],
)
def test_each_round_reuses_the_last_prompt_and_its_reply(sample, agent):
    engine, service, rounds = sample.engine, sample.server.service, []
    submit = engine.submit

    def recording(request, listener):
        tokens = list(request.tokens)
        rounds.append(tokens)

        def listen(event):
            tokens.extend([event.id] if isinstance(event, Token) else [])
            listener(event)

        return submit(request, listen)

    greedy = mock.patch.object(service, "sampling", service.sampling.changed(temp=0))
    with mock.patch.object(engine, "submit", recording), greedy:
        _, *reused = agent(sample)
    for count, before in zip(reused, rounds[:3], strict=True):
        assert len(before) - count in (0, 1)  # the token that ended the reply need not have run
    assert "It is rainy in Oslo." in engine.tokenizer.decode(rounds[3])
