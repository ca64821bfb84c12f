"""DeepSeek's fixed prompt sentences. They differ by release, so they come from the checkpoint."""

import ast
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self

from mlx_hyds.chat import dsml
from mlx_hyds.errors import InputError

ENCODER_FILE = "encoding/encoding_dsv4.py"
# Stock tools drop `encoding/` when they save a model, but keep the tokenizer's config.
CONFIG_KEY = "deepseek_v4_sentences"
VERSION = 1
LEVELS = ("low", "high", "max")

ReadFile = Callable[[str], bytes | None]


@dataclass(frozen=True)
class PromptStrings:
    tools: str  # a format string, as is the next
    response_format: str
    efforts: dict[str, str]  # what opens the prompt at each of `LEVELS`
    default_effort: str

    def __post_init__(self) -> None:
        efforts = self.efforts if isinstance(self.efforts, dict) else {}
        texts = [self.tools, self.response_format, *map(efforts.get, LEVELS)]
        if not all(isinstance(text, str) for text in texts) or self.default_effort not in LEVELS:
            raise InputError(f"{ENCODER_FILE} lacks text for tools, formats or an effort")
        try:
            self.about_tools("")
            self.about_format("")
        except (LookupError, AttributeError, ValueError) as error:
            raise InputError(f"cannot fill in a template of {ENCODER_FILE}: {error}") from None

    def about_tools(self, schemas: str) -> str:
        return self.tools.format(
            tool_schemas=schemas,
            dsml_token=dsml.TOKEN,
            thinking_start_token=dsml.MARKUP.think_start,
            thinking_end_token=dsml.MARKUP.think_end,
        )

    def about_format(self, schema: str) -> str:
        return self.response_format.format(schema=schema)

    def to_config(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_config(cls, stored: dict[str, Any]) -> Self:
        fields = dict(stored)
        if fields.pop("version", None) != VERSION:
            raise InputError(f"{CONFIG_KEY} in tokenizer_config.json is from another mlx_hyds")
        return cls(**fields)


def read(read_file: ReadFile) -> PromptStrings | None:
    """Takes the literals out of the release's encoder, if it has one, without running it."""
    source = read_file(ENCODER_FILE)
    if source is None:
        return None
    try:
        assigned = _assignments(ast.parse(source))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{ENCODER_FILE} is not Python: {error}") from None

    def literal(name: str) -> Any:
        try:
            return ast.literal_eval(assigned[name])
        except (KeyError, ValueError):
            raise InputError(f"{ENCODER_FILE} does not set {name} to a literal") from None

    if "REASONING_EFFORT_MAX" in assigned:  # the previews
        efforts, default = {"low": "", "high": "", "max": literal("REASONING_EFFORT_MAX")}, "high"
    else:
        efforts, default = literal("REASONING_EFFORT_PROMPTS"), literal("DEFAULT_REASONING_EFFORT")
    return PromptStrings(
        literal("TOOLS_TEMPLATE"), literal("response_format_template"), efforts, default
    )


def as_config(read_file: ReadFile) -> dict[str, Any]:
    """The encoder's sentences as an entry of tokenizer_config.json, if there is an encoder."""
    found = read(read_file)
    return {CONFIG_KEY: found.to_config()} if found else {}


def _assignments(module: ast.Module) -> dict[str, ast.expr]:
    assigned = {}
    for statement in module.body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                assigned[name] = value
    return assigned
