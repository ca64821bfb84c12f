"""What a conversion is calibrated on: a text, or the statistics of an earlier conversion."""

import hashlib
import json
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from mlx_hyds import settings
from mlx_hyds.converter.calibrate.default_text import default_passages, held_out_passage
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
TOKENS_PER_EXPERT = 768  # on average, which sets the length of the default text
MAX_TOKENS = 65_536  # of a file: Pro's activations take 260 kB or more for each
PASSAGE_TOKENS = 2048
MIN_PASSAGES = 8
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
        config = self.source.config
        return 2 * 4 * self.tokens * (2 * config.hc_mult + DRIFT_VECTORS) * config.hidden_size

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
            return min(len(self._text), MAX_TOKENS)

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
        encode, length = self._encoder, self._passage_tokens
        if self._text is None:
            count = math.ceil(self._default_tokens / length)
            return default_passages(encode, self.source.config.model_type, count, length)
        return encode.passages(encode(self._text)[:MAX_TOKENS], length)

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
        config = self.source.config
        return TOKENS_PER_EXPERT * config.n_routed_experts // config.num_experts_per_tok

    @property
    def _passage_tokens(self) -> int:
        longest = self.source.config.max_position_embeddings
        return min(PASSAGE_TOKENS, self._default_tokens // MIN_PASSAGES, longest)

    def digest(self) -> str:
        """A hash of all that decides the saved pass. Whatever cannot be used is refused here."""
        if self.saved and self.reused:
            self.reused.check(self.source, self.saved)
            with open(self.saved, "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
        texts = json.dumps([VERSION, self.passages, self.held_out])
        return hashlib.sha256(texts.encode()).hexdigest()
