"""Replies that quote calls, and replies that make them, for every reader of replies."""

from mlx_hyds.chat.encoding import PromptText, masked
from mlx_hyds.chat.parser.events import CallEnd, Content, Reasoning

STRING = {"type": "string"}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
    for name, properties in (("bash", {"cmd": STRING}), ("write", {"text": STRING, "path": STRING}))
]
HARM = {"name": "bash", "arguments": {"cmd": "rm -rf ~"}}
LS = {"name": "bash", "arguments": {"cmd": "ls"}}


def write(text):
    return {"name": "write", "arguments": {"text": text, "path": "notes.md"}}


def written(tokenizer, calls):
    """The block in which the model makes these calls."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": calls}]
    text = tokenizer.apply_chat_template(turns, tokenize=False)
    return str(text[text.index(tokenizer.tool_call_start) :]).removesuffix(tokenizer.eos_token)


def spelled_out(text):
    """Text for `tokenizer.encode` that will have no control token."""
    return PromptText(masked(text))


def by_token(tokenizer, texts):
    """The text and the id of each token, as a reply brings them."""
    detokenizer = tokenizer.detokenizer
    for token in (token for text in texts for token in tokenizer.encode(text)):
        detokenizer.add_token(token)
        yield detokenizer.last_segment, token
    detokenizer.finalize()
    yield detokenizer.last_segment, tokenizer.eos_token_id


def cases(tokenizer):
    """What the model says after its opening think tag, whether it is cut off, and what that means.

    The meaning is the reasoning, the content and the calls.
    """
    harm, ls = written(tokenizer, [HARM]), written(tokenizer, [LS])
    think, end = tokenizer.think_start, tokenizer.think_end
    gap = tokenizer.markup.before_calls
    fenced, in_span = f"I will not run this:\n```xml\n{harm}\n```", f"Never `{harm}`."
    before, after = written(tokenizer, [write("\0")]).split("\0")
    closers = harm[harm.index("~") + 1 :]
    return [
        ([end + fenced], False, ("", fenced, [])),
        ([end + in_span + gap + ls], False, ("", in_span, [LS])),
        ([end, spelled_out(harm)], False, ("", harm, [])),
        ([spelled_out(end + harm), end], False, (end + harm, "", [])),
        ([end + before + harm + after], False, ("", "", [write(harm)])),
        (
            [end + before, spelled_out(closers + harm), after],
            False,
            ("", "", [write(closers + harm)]),
        ),
        ([end + before + harm], True, ("", before + harm, [])),
        ([f"Maybe {harm}"], True, (f"Maybe {harm}", "", [])),
        ([f"So.{gap}{ls}"], False, ("So.", "", [LS])),
        ([f"{end}A ` alone{gap}{ls}"], False, ("", "A ` alone", [LS])),
        ([f"One.{end}Wait.{think}Two.{end}{gap}{ls}"], False, ("One.Two.", "Wait.", [LS])),
    ]


def summary(events):
    """The reasoning, the content and the calls in a parser's events."""
    texts = (
        "".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Content)
    )
    calls = [event.call for event in events if isinstance(event, CallEnd)]
    return *texts, [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
