"""The grammar of a whole reply: free reasoning, and then an answer or calls."""

import json
from functools import lru_cache
from typing import Any

from mlx_hyds.chat.encoding import control_tokens
from mlx_hyds.chat.grammar.calls import CallGrammar
from mlx_hyds.chat.grammar.keywords import Unenforceable
from mlx_hyds.chat.grammar.lark import Lark
from mlx_hyds.chat.grammar.matcher import Matcher
from mlx_hyds.chat.grammar.values import ANSWER, Values
from mlx_hyds.chat.markup import Tools
from mlx_hyds.chat.messages import function_of, to_json
from mlx_hyds.errors import InputError


def reply_grammar(
    tokenizer: Any,
    *,
    thinking: bool,
    response_format: Any = None,
    tools: Tools = None,
    withheld: bool = False,
    must_call: bool = False,
    single_call: bool = False,
) -> str | None:
    """A grammar for `Matcher`, or None if the request constrains nothing.

    `response_format` is a JSON schema, or `{"type": "json_object"}`. `withheld` says that the
    prompt shows more than the `tools` that may be called. Raises `InputError`, with the reason,
    for a schema that cannot be compiled.
    """
    functions = list(map(function_of, tools or ()))
    strict = any(function.get("strict") is True for function in functions)
    if response_format is None and not (must_call or strict or withheld):
        return None
    return _grammar(
        tokenizer, to_json([response_format, functions]), thinking, must_call, single_call
    )


@lru_cache(maxsize=16)  # agents send the same tools with every request
def _grammar(
    tokenizer: Any, schemas: str, thinking: bool, must_call: bool, single_call: bool
) -> str:
    response_format, functions = json.loads(schemas)
    markup = tokenizer.markup
    controls = control_tokens(tokenizer)
    used = (*markup.call_tokens, markup.think_end)
    lark = Lark({token: controls[token] for token in used if token in controls})

    answers = []
    if response_format is not None and not must_call:
        answers.append(_json_answer(lark, response_format))
    if functions:
        call = lark.rule(" | ".join(map(CallGrammar(lark, markup).call, functions)))
        start = markup.calls_start + markup.between_tags
        calls = f"{call}{'' if single_call else '+'} {lark.literal(markup.calls_end)}"
        if response_format is None and not must_call:
            # Prose may follow a block, or a model that only quotes one could not close its quote.
            answers.append(f"({lark.text_before(start)} {calls})* {lark.text_before('')}")
        else:
            answers.append(f"{lark.literal(markup.before_calls + start)} {calls}")
    answers = answers or [lark.text_before("")]  # text holds no control token, and so no call
    reasoning = lark.text_before(markup.think_end)
    grammar = lark.grammar(f"{reasoning if thinking else ''} ({' | '.join(answers)})")
    Matcher(tokenizer, grammar)  # raises what only the whole shows
    return grammar


def _json_answer(lark: Lark, schema: Any) -> str:
    if not isinstance(schema, dict):
        raise InputError(f"a response format must be a JSON schema, not {schema!r:.80}")
    schema = {"type": "object"} if schema == {"type": "json_object"} else schema
    values = Values(lark, schema, ANSWER)
    try:
        return values.settled(lambda: values.json([schema]))
    except Unenforceable as error:
        raise InputError(f"the response format cannot be compiled: {error}") from None
