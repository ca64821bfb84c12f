"""Random JSON schemas, and random replies that a grammar allows."""

import numpy as np

from mlx_hyds.chat.grammar import Matcher

DEFS = {
    "Word": {"type": "string", "maxLength": 4},
    "Chain": {
        "type": "object",
        "properties": {"next": {"$ref": "#/$defs/Chain"}},
        "additionalProperties": False,
    },
}
LEAVES = [
    *({"type": kind} for kind in ("string", "integer", "number", "boolean", "null")),
    {"type": "string", "description": "Plain."},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[a-c]{2}[0-9]$"},
    {"type": "string", "format": "date"},
    {"type": ["string", "null"]},
    {"type": ["string", "integer"], "minimum": 500},
    {"type": "integer", "minimum": -3, "maximum": 40},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    {"enum": ["a", "a b", '"é\n', "7", ""]},
    {"enum": [1, "7", None, [2]]},
    {"type": "string", "enum": ["x", 3]},
    {"const": "null"},
    {"$ref": "#/$defs/Word"},
    {"$ref": "#/$defs/Chain"},
    {},
    {"type": ["string", "array", "boolean"], "items": {"type": "null"}, "maxLength": 6},
    {"type": "string", "pattern": r'^(?!a)[a-c"\\\n]{1,3}$', "format": "path"},
    {"type": "string", "format": "uuid"},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 99},
    {"type": "number", "exclusiveMinimum": 1, "maximum": 1.5},
    {"type": "array", "items": {"enum": ["a", 1, None]}, "uniqueItems": True, "minItems": 2},
    {"type": "array", "prefixItems": [{"const": {"a": 1}}, {"type": "boolean"}], "items": False},
    {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "maxProperties": 1},
    {"oneOf": [{"type": "integer", "minimum": 3}, {"type": "integer", "maximum": 5}]},
    {"enum": ["a", "b", 2, True], "not": {"enum": ["a", 2]}},
    {"enum": [1, 2, "a", "bb"], "if": {"type": "string"}, "then": {"minLength": 2}},
]
NAMES = ["a", "ab", "path", "arguments", "名", "two words", "{0}", "rule1"]


def random_schema(rng, depth=2):
    kind = rng.choice(["leaf"] * 4 + ["array", "object", "anyOf"]) if depth else "leaf"
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth - 1), "maxItems": 3}
    if kind == "anyOf":
        return {"anyOf": [random_schema(rng, depth - 1) for _ in range(2)]}
    return random_object(rng, depth - 1) if kind == "object" else rng.choice(LEAVES)


def random_object(rng, depth=2):
    names = rng.sample(NAMES, rng.randrange(4))
    return {
        "type": "object",
        "properties": {name: random_schema(rng, depth) for name in names},
        "required": [name for name in names if rng.random() < 0.7],
        "additionalProperties": False,
    } | rng.choice(_relations(names))


def _relations(names):
    """Keywords that tie an object's properties together, and leave it some value."""
    if len(names) < 2:
        return [{}]
    return [
        {},
        {"minProperties": 2},
        {"dependentRequired": {names[0]: [names[1]]}},
        {"anyOf": [{"required": [name]} for name in names]},
        {"patternProperties": {f"^{names[0].replace('{', '[{]')}$": {}}},
    ]


def random_reply(tokenizer, grammar, rng, max_tokens=1500):
    """The text of a walk over the masks that leans towards closing things. None if it runs on."""
    markup = tokenizer.markup
    tags = (markup.think_end, markup.calls_end, markup.call_tags[1], markup.parameter_tags[1])
    endings = [tokenizer.encode(text) for text in (*tags, *'"]},', '",', '"}', tokenizer.eos_token)]
    matcher, tokens, ending = Matcher(tokenizer, grammar), [], []
    while len(tokens) < max_tokens:
        allowed = matcher.allowed(len(tokenizer))
        if not ending and rng.random() < 0.3:
            ending = rng.choice([each for each in endings if allowed[each[0]]] or [[]])
        if ending and allowed[ending[0]]:
            token, *ending = ending
        else:
            token, ending = int(rng.choice(np.flatnonzero(allowed))), []
        if token in tokenizer.eos_token_ids:
            return tokenizer.decode(tokens)
        matcher.advance(token)
        tokens.append(token)
    return None
