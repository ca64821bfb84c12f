"""Tokens a second: decoding with and without drafts, and prefill."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.cost_model.chips import KnownChip
from benchmarks.cost_model.costs import Costs, Passes
from benchmarks.cost_model.profile import Profile, our_profile
from benchmarks.cost_model.workload import Workload
from mlx_hyds.ops.runtime.linears import MAX_ROWS

CONTEXT = 8192

# The chance that each draft of a round is accepted, with all before it, when decoding greedily.
DSPARK_CHAT = (0.74, 0.48, 0.26, 0.17, 0.13)  # vllm-ascend#13640
DSPARK_CODE = tuple(0.83**n for n in range(1, 6))  # the middle of TensorFold's 3.2 to 4.7 a round
MTP_CHAT = (0.775, 0.49, 0.31)  # Hy4's, from tenstorrent/tt-metal; Flash's is alike (omlx#2113)
# What a draft keeps of that chance at temperature 1: the acceptance of `benchmarks.acceptance`,
# over how often its two models agree greedily.
KEPT_WITH_NOISE, KEPT_BY_ARGMAX = 0.679 / 0.705, 0.544 / 0.705


class Speed(NamedTuple):
    """`costs` are those of all the `tokens`."""

    tokens: float
    costs: Costs
    drafts: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.costs.total


class Projection:
    """One model on one chip, by our kernels unless another `profile` is given."""

    def __init__(self, workload: Workload, chip: KnownChip, profile: Profile | None = None) -> None:
        self.workload, self.profile = workload, profile or our_profile(workload.config)
        self.passes = Passes(workload, chip, self.profile)

    def decode(self, context: int = CONTEXT, requests: int = 1) -> Speed:
        """Without drafts. The speed is that of all `requests` together."""
        return Speed(requests, self.passes.step(context, 1, requests))

    def chat(self, context: int = CONTEXT, requests: int = 1) -> Speed:
        """At temperature 1, with as many drafts as pay best."""
        accepted = DSPARK_CHAT if self.workload.markov_head else MTP_CHAT
        return self.drafted(accepted, context, requests)

    def drafted(
        self, accepted: Sequence[float], context: int = CONTEXT, requests: int = 1
    ) -> Speed:
        """As `chat`, for text of which the drafter gets the shares `accepted` right greedily."""
        kept = KEPT_WITH_NOISE if self.profile.shares_noise else KEPT_BY_ARGMAX
        speeds, tokens = [self.decode(context, requests)], 1.0
        deepest = max(MAX_ROWS // requests - 1, 0) if self.workload.drafter else 0
        for drafts, chance in enumerate(accepted[:deepest], 1):
            tokens += chance * kept**drafts
            speeds.append(Speed(requests * tokens, self.round(drafts, context, requests), drafts))
        return max(speeds, key=lambda speed: speed.tokens_per_second)

    def round(self, drafts: int, context: int = CONTEXT, requests: int = 1) -> Costs:
        """Drafting, and verifying the drafts."""
        drafting = self.drafting(drafts, requests)
        costs = self.passes.step(context, 1 + drafts, requests)
        costs.add("drafter", drafting.total, nbytes=drafting.nbytes.total())
        costs.add("host", self.profile.idle_seconds)
        return costs

    def drafting(self, drafts: int, requests: int = 1) -> Costs:
        """DSpark drafts a block in one pass, and then runs its Markov head for each draft in turn.

        MTP runs its layer and the head for each.
        """
        work, passes, config = self.workload, self.passes, self.workload.config
        head = [part._replace(format=self.profile.draft_head or part.format) for part in work.head]
        if not work.markov_head:
            each = passes.products([*work.drafter, *head], 1, requests) + passes.fixed(1, requests)
            return sum([each] * drafts, Costs())
        words = min(self.profile.markov_candidates or config.vocab_size, config.vocab_size)
        markov = [
            part._replace(weights=words * part.weights // part.outputs, outputs=words)
            for part in work.markov_head
        ]
        block = passes.products(work.drafter, config.draft_block, requests)
        block += passes.fixed(work.drafter_layers, config.draft_block * requests)
        # Each request has candidates of its own. The head launches half as much as a layer.
        each = sum([passes.products(markov, 1)] * requests, passes.fixed(1 / 2))
        return sum([each] * drafts, block + passes.products(head, drafts, requests))

    def prefill(self, tokens: int, start: int = 0, chunk: int | None = None) -> Speed:
        """`tokens` of a prompt after `start` cached ones."""
        end, chunk = start + tokens, chunk or self.profile.chunk
        chunks = (self.passes.chunk(at, min(chunk, end - at)) for at in range(start, end, chunk))
        return Speed(tokens, sum(chunks, Costs()))
