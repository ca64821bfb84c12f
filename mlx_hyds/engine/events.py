"""What goes into the engine, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from mlx_hyds.draft import DraftStats
from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.offload.usage import DiskUse
from mlx_hyds.validation import check_fields

MAX_TOP_LOGPROBS = 20

FinishReason = Literal["stop", "length", "interrupted"]


@dataclass(frozen=True)
class Request:
    """One prompt to continue."""

    tokens: Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    penalties: Penalties = field(default_factory=Penalties)
    # None for the rest of the context, 0 for the prompt alone
    max_tokens: Annotated[int | None, Field(ge=0, le=2**63)] = None
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**64)] = None  # None for a fresh one
    # None for no logprobs, 0 for the sampled token's alone
    top_logprobs: Annotated[int | None, Field(ge=0, le=MAX_TOP_LOGPROBS)] = None
    score_prompt: bool = False  # asks for `PromptLogprobs`, which needs the whole prompt run
    grammar: str | None = None  # a `Prompt`'s, which the reply must follow
    branches: Sequence[int] = ()  # a `Prompt`'s, at which to keep resume points
    # the tokens after which the reasoning that the prompt opened is closed; no other may be opened
    thinking_budget: Annotated[int | None, Field(ge=0)] = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass
class Statistics:
    """The counts and speeds of one reply."""

    prompt_tokens: int = 0
    reused_tokens: int = 0  # of the prompt's, those that were not run
    reply_tokens: int = 0
    prefill_speed: float = 0.0  # tokens a second
    decode_speed: float = 0.0
    finish_reason: FinishReason = "interrupted"
    drafts: DraftStats = field(default_factory=DraftStats)
    disk: DiskUse = field(default_factory=DiskUse)  # in decoding, by all requests that ran then


class Logprobs(NamedTuple):
    """Of a token and of the likeliest ones, before penalties, filters and temperature."""

    chosen: float
    top: list[tuple[int, float]]  # token ids and their logprobs, likeliest first


class Progress(NamedTuple):
    """How far the prompt has been run. Sent when it starts, and after each chunk.

    A long chunk also sends one after each layer, with that share of its tokens.
    """

    done: int  # of the tokens to run
    total: int
    reused: int  # the prompt's tokens that need no run


class PromptLogprobs(NamedTuple):
    """The logprobs of each token of the prompt but the first. Sent before any `Token`."""

    logprobs: list[Logprobs]


class Token(NamedTuple):
    """A sampled token. The last of a reply brings any text that the detokenizer held back."""

    id: int
    text: str  # empty for an end-of-sequence token, and while a character is incomplete
    logprobs: Logprobs | None = None


class Done(NamedTuple):
    """The last event of a request that ended, or was cancelled."""

    statistics: Statistics


class Failed(NamedTuple):
    """The last event of a request that failed. An `InputError` is the request's own fault."""

    error: Exception


Event = Progress | PromptLogprobs | Token | Done | Failed
Listener = Callable[[Event], object]
