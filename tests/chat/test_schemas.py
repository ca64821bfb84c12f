"""The schemas that zod and pydantic write, and the corners of JSON Schema, as strict tools."""

import random
import re
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from mlx_hyds import parse_reply
from mlx_hyds.chat.grammar import Matcher, reply_grammar
from mlx_hyds.chat.grammar.lark import Lark
from mlx_hyds.chat.grammar.strings import Strings
from mlx_hyds.chat.grammar.values import ARGUMENT, Values
from mlx_hyds.errors import InputError
from mlx_hyds.tools.conversation.classes import as_schema
from tests.chat.replies import written

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


def of(annotation):
    return TypeAdapter(annotation).json_schema()


def check(tokenizer, parameters, valid, invalid):
    tools = [{"name": "f", "parameters": parameters, "strict": True}]
    grammar = reply_grammar(tokenizer, thinking=False, tools=tools, must_call=True)
    for arguments in valid + invalid:
        block = written(tokenizer, [{"name": "f", "arguments": arguments}])
        text = tokenizer.markup.before_calls + block
        tokens = tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False)
        allowed = Matcher(tokenizer, grammar).accepts(tokens) == len(tokens)
        assert allowed == (arguments in valid), arguments
        if allowed:
            (call,) = parse_reply(tokenizer, text, tools, thinking=False).tool_calls
            assert call["arguments"] == arguments


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (STRING | {"pattern": "^[A-Z][a-z]+$"}, ["Paris"], ["paris", True]),
        (STRING | {"pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@\w+$"}, ["a.b@c"], [".a@c", "a..b@c"]),
        (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
        (of(timedelta), ["PT1H5S", "P1Y3D", "PT0.5S", "P2W"], ["P", "PT", "P1DT", "P1W2D"]),
        (STRING | {"format": "hostname"}, ["a.b", "a.b."], ["a..b", "-a"]),
        (as_schema(Annotated[Decimal, Field(gt=0)]), [1.5], ["Tokyo", -1]),
        (as_schema(dict[int, str]), [{"-1": "a", "20": "b"}], [{"x": "a"}, {"1.5": "a"}]),
        (as_schema(dict[bool, int]), [{"true": 1}], [{"x": 1}]),
        (of(Path), ['a "b"/</c'], []),
        (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["1.50"], ["-.", "x"]),
        (of(Annotated[float, Field(gt=0, lt=3.4e38)]), [1e-05, 2.5], [0, -1e-05, 1e39]),
        ({"type": ["string", "integer"], "minimum": 5}, [7, "7 up"], [4]),
        ({"type": ["string", "array"], "items": INTEGER}, ["[a]", [1]], [["a"]]),
        ({"propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": "b"}]),
        ({"type": "object", "propertyNames": {"minLength": 2}}, [{"ab": 1}], [{"a": 1}]),
        (of(set[Literal["a", "b"]]), [["b", "a"], []], [["a", "a"]]),
        (of(tuple[int, str]), [[1, "a"]], [[1], [1, "a", 2]]),
    ],
)
def test_a_parameter(tokenizer, schema, valid, invalid):
    parameters = {"$id": "https://example.com/f", "properties": {"k": schema}}
    check(tokenizer, parameters, *([{"k": each} for each in group] for group in (valid, invalid)))


AB = {"properties": {"a": STRING, "b": INTEGER}}
MANY = {"properties": {f"p{i}": INTEGER for i in range(70)}, "required": ["p68"]}


@pytest.mark.parametrize(
    ("parameters", "valid", "invalid"),
    [
        (of(Home), [{"pet": {"lives": 1, "kind": "cat"}}], [{"pet": {}}, {"pet": {"kind": "x"}}]),
        (of(Dog), [{"friends": [{"friends": [{}]}]}, {}], [{"friends": [1]}]),
        (of(dict[str, int]), [{"x": 1, "two words": 2}], [{"x": "y"}]),
        (
            AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"b": 1}],
            [{"a": "", "b": 1}],
        ),
        (AB | {"minProperties": 1, "maxProperties": 1}, [{"a": "x"}], [{}, {"a": "", "b": 1}]),
        (AB | {"dependencies": {"a": ["b"]}}, [{"b": 1, "a": "x"}, {}], [{"a": "x"}]),
        ({"allOf": [AB, {"required": ["b"]}]}, [{"b": 1}], [{"a": "x"}]),
        (AB | {"patternProperties": {"^x": INTEGER}}, [{"x1": 1, "a": "x"}], [{"x1": "y"}]),
        (MANY, [{"p3": 1, "p68": 2}], [{"p3": 1}]),
    ],
)
def test_a_root(tokenizer, parameters, valid, invalid):
    check(tokenizer, parameters, valid, invalid)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (of(set[str]), "`uniqueItems`"),
        (STRING | {"pattern": r"(a)\1"}, r"`pattern` .* has \\1"),
        (STRING | {"pattern": "^a$", "minLength": 2}, "no value fits.*`pattern`"),
        (INTEGER | {"multipleOf": 0.123456789}, "`multipleOf`"),
        ({"type": "array", "contains": INTEGER}, "`contains`"),
        ({"$ref": "#"}, r"no value fits .*`\$ref`"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(tokenizer, schema, reason):
    root = {"type": "object", "properties": {"k": schema}, "required": ["k"]}
    with pytest.raises(InputError, match=f"{reason}.*, at 'k") as refusal:
        reply_grammar(tokenizer, thinking=False, response_format=root)
    assert not re.search("(?i)rule|%json", str(refusal.value))


def test_a_long_string_is_written_to_its_limit(real_tokenizer):
    schema = {"properties": {"k": STRING | {"maxLength": 65536}}}
    check(real_tokenizer, schema, [{"k": "word " * 13107}], [{"k": "word " * 13108}])


def test_patterns_match_as_pythons_do():
    rng, lark = random.Random(0), Lark({})
    pieces = ["a", '"', "[^a]", ".", "(a|b\\\\)+", r"\w{1,2}", "(?=.b)", "(?!a)", "(b$|a)?", r"\s*"]
    for strings in (Strings(lark, in_json=False), Strings(lark, in_json=True)):
        for _ in range(30):
            pattern = rng.choice(["", "^", "(^|b)"]) + "".join(rng.choices(pieces, k=3))
            pattern += rng.choice(["", "$"])
            terminal = strings.matching(pattern)
            for _ in range(30):
                text = "".join(rng.choices('aab"\\\né', k=rng.randrange(5)))
                found = re.search(pattern.replace("$", r"\Z"), text, re.ASCII)
                assert strings.holds(terminal, text) == bool(found), (pattern, text)


def test_numbers_are_within_their_bounds():
    rng, lark = random.Random(0), Lark({})
    points = [-(2**63), -2.25, -2.2, -1, 0, 0.001, 0.5, 1, 1.0, 1.05, 1.5, 99.99, 100, 2**53 + 1]
    for _ in range(40):
        low, high = sorted(rng.sample(points, 2))
        open_low, open_high = rng.choices([low < high, False], k=2)
        schema = {"type": "number", "minimum": low, "maximum": high}
        schema |= {"exclusiveMinimum": open_low, "exclusiveMaximum": open_high}
        rule = Values(lark, schema, ARGUMENT).json([schema])
        for x in points:
            fits = (
                low <= x <= high and not (open_low and x == low) and not (open_high and x == high)
            )
            assert lark.matches(rule, repr(x)) == fits, (schema, x)
