"""What a conversion is calibrated on: a text, or the statistics of an earlier conversion."""

import hashlib
import itertools
import json
import math
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from mlx_hyds import settings
from mlx_hyds.converter.calibrate.default_text import SHARES, default_passages, held_out_passage
from mlx_hyds.converter.calibrate.statistics import VERSION, CalibrationStatistics, input_of
from mlx_hyds.converter.calibrate.text import Encoder, read_text
from mlx_hyds.converter.output import STATISTICS
from mlx_hyds.converter.plan.classes import class_of
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError
from mlx_hyds.models import architecture_of
from mlx_hyds.paths import user_path

CALIBRATED_BITS = 3  # and fewer
TOKENS_PER_EXPERT = 768  # on average and at least, which sets the length of the default text
MAX_DEFAULT_TOKENS = 57_344  # nearly all of that text
MAX_TOKENS = 65_536  # of a file: Pro's activations take 260 kB or more for each
PASSAGE_TOKENS = 2048
MIN_PASSAGES = 8
# Refits are validated on this share of the default text. A file may be of one kind only, so all of
# it is fitted, and a passage of each kind follows it. These give an expert this many tokens.
VALIDATION_SHARE = 1 / 8
VALIDATION_TOKENS_PER_EXPERT = 192
HELD_OUT_TOKENS = 2048
# Drift correction holds this many vectors of the model's width for each token (measured), besides
# two sets of streams. It runs only if all that fits in half of this machine's memory.
DRIFT_VECTORS = 9
DRAFTER_TOKENS = 512  # of each passage: DSpark makes five rows of every token


def calibration_for(plan: Plan, given: str | Path | None) -> "Calibration | None":
    """The calibration that the plan needs or the user asked for, if any."""
    targets = [plan.formats[name] for name, w in plan.weights.items() if plan.quantizes(w)]
    bits = [target.bits for target in targets if target.calibrated]
    if given is not None and not bits:
        raise InputError(
            "--calibration is for affine and trellis codes: this conversion makes none"
        )
    max_bits = math.inf if plan.recipe.calibrate or plan.trellis_weights else CALIBRATED_BITS
    if given is None and not any(each <= max_bits for each in bits):
        return None
    source = replace(plan.source, weights=plan.weights, drafter=plan.drafter)
    downs = (weight for weight in plan.weights.values() if class_of(weight) == "expert_down")
    return Calibration(source, given, any(map(plan.feeds_back, downs)))


class Calibration:
    """The text that a conversion runs, or the statistics that it reuses, and what that costs.

    `given` is a text file, saved statistics, their folder, or None for the default text. `refits`
    says that the plan has experts which could be refitted to the drift.
    """

    def __init__(self, source: Source, given: str | Path | None, refits: bool = False) -> None:
        self.source = source
        path = None if given is None else user_path(given)
        if path is not None and path.is_dir():
            if not (path / STATISTICS).is_file():
                raise InputError(f"{path} is a folder, but not that of a calibrated conversion")
            path /= STATISTICS
        self.saved = path if path is not None and path.suffix == ".npz" else None
        self._refits = refits and self.saved is None  # saved statistics run no text
        self.reused = None if self.saved is None else CalibrationStatistics.load(self.saved)[0]
        self._text = None if path is None or self.saved else read_text(path, MAX_TOKENS)

    def __str__(self) -> str:
        if self.saved:
            return "statistics from an earlier conversion"
        if self._text is None:
            return "the default mix of code, agent work, maths and 15 languages"
        return f"a text file's first {MAX_TOKENS:,} tokens at most"

    @property
    def caveats(self) -> list[str]:
        if not self._refits or self.corrects_drift:
            return []
        memory = math.ceil(self._memory_for_drift / settings.GIB)
        return [f"Drift is not corrected: with this text, that takes a machine with {memory} GB."]

    @property
    def corrects_drift(self) -> bool:
        """Whether the text runs through the converted layers as well as the source's."""
        return self._refits and self._memory_for_drift <= settings.installed_memory()

    @property
    def _memory_for_drift(self) -> int:
        return 2 * self.tokens * self._memory_per_token

    @property
    def _memory_per_token(self) -> int:
        config = self.source.config
        return 4 * (2 * config.hc_mult + DRIFT_VECTORS) * config.hidden_size

    @cached_property
    def tokens(self) -> int:
        """About how many tokens will run. Without a tokenizer, a file's characters are counted."""
        if self.saved:
            return 0
        if self._text is None:
            return self._default_tokens
        try:
            return sum(map(len, self.passages))
        except InputError:  # a plan can be shown all the same, and `digest` raises it again
            return min(len(self._text), MAX_TOKENS) + self._added_tokens

    @property
    def spare_disk_bytes(self) -> int:
        """Disk for the statistics and the saved activations, doubled since a save is atomic."""
        if self.saved:
            return self.saved.stat().st_size
        config, length = self.source.config, self._passage_tokens
        matrices = (weight for weight in self.source.weights.values() if weight.quantizable)
        inputs = {input_of(w.name): math.prod(w.shape) // w.shape[-2] for w in matrices}
        kept = len(architecture_of(config).drafter_inputs(config)) if self.source.drafter else 0
        passages, position = math.ceil(self.tokens / length), config.hc_mult * config.hidden_size
        runs = (1 + self.corrects_drift) * passages + 2  # the held-out passage runs twice
        values = runs * length * (position + config.index_topk)
        values += passages * kept * min(DRAFTER_TOKENS, length) * position
        return 2 * 4 * (values + sum(inputs.values()))

    @cached_property
    def passages(self) -> list[list[int]]:
        """The passages of all `_texts`, which statistics come from."""
        return [passage for text in self._texts for passage in text]

    @property
    def validation(self) -> list[int]:
        """The token of the `passages` at which each text that validates the refits begins."""
        return list(itertools.accumulate(sum(map(len, text)) for text in self._texts[:-1]))

    @cached_property
    def _texts(self) -> list[list[list[int]]]:
        """The passages that refits are fitted to, and then those of each text that validates."""
        encode, length = self._encoder, self._passage_tokens
        default = partial(default_passages, encode, self.source.config.model_type)
        if self._text is None:
            passages = default(math.ceil(self._default_tokens / length), length)
            fitted = len(passages) - math.ceil(VALIDATION_SHARE * len(passages))
            return [passages[:fitted], passages[fitted:]]
        each = min(self._added_tokens // len(SHARES), length)
        kinds = [default(1, each, {kind: 1}) for kind in SHARES if each]
        return [encode.passages(encode(self._text)[:MAX_TOKENS], length), *kinds]

    @property
    def _added_tokens(self) -> int:
        """Of the default text, after a file's."""
        return self._tokens_giving(VALIDATION_TOKENS_PER_EXPERT) if self._refits else 0

    @cached_property
    def held_out(self) -> list[int]:
        """A passage that no statistic comes from, to score the result on."""
        length = min(HELD_OUT_TOKENS, self._passage_tokens)
        return held_out_passage(self._encoder, self.source.config.model_type, length)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder.of(self.source)

    @property
    def _default_tokens(self) -> int:
        """Refits get up to a token for each input of an expert's down, in a third of the memory."""
        inputs = self.source.config.moe_intermediate_size if self._refits else 0
        room = settings.installed_memory() // (3 * self._memory_per_token)
        most = min(self._tokens_giving(inputs), room, MAX_DEFAULT_TOKENS)
        return max(self._tokens_giving(TOKENS_PER_EXPERT), most - most % self._passage_tokens)

    def _tokens_giving(self, each_expert: int) -> int:
        config = self.source.config
        return each_expert * config.n_routed_experts // config.num_experts_per_tok

    @property
    def _passage_tokens(self) -> int:
        longest = self.source.config.max_position_embeddings
        return min(PASSAGE_TOKENS, self._tokens_giving(TOKENS_PER_EXPERT) // MIN_PASSAGES, longest)

    def digest(self) -> str:
        """A hash of all that decides the saved pass. Whatever cannot be used is refused here."""
        if self.saved and self.reused:
            self.reused.check(self.source, self.saved)
            with open(self.saved, "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
        texts = json.dumps([VERSION, self.passages, self.held_out])
        return hashlib.sha256(texts.encode()).hexdigest()
