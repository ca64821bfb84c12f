"""How far a calibrated conversion has come, and the file that lets it go on from there."""

from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_hyds.converter.calibrate.calibrate import Calibration
from mlx_hyds.converter.calibrate.layerwise import Passage
from mlx_hyds.converter.calibrate.statistics import Arrays, CalibrationStatistics, fingerprint


@dataclass
class SavedPass:
    """The statistics and the activations after `stage` stages."""

    statistics: CalibrationStatistics
    stage: int = 0
    calibration: list[Passage] = field(default_factory=list)  # the text, in the source
    drifting: list[Passage] = field(default_factory=list)  # and in the conversion, if needed
    source: list[Passage] = field(default_factory=list)  # the held-out one, in the source
    converted: list[Passage] = field(default_factory=list)  # and in the conversion
    scores: np.ndarray | None = None  # its `token_scores`, after the head

    def save(self, path: Path) -> None:
        state = {"stage": np.array(self.stage)}
        if self.scores is not None:
            state["scores"] = self.scores
        passages = [*self.calibration, *self.source, *self.converted, *self.drifting]
        for number, passage in enumerate(passages):
            parts = {"streams": passage.streams, "chosen": passage.chosen}
            parts |= {str(layer): streams for layer, streams in passage.kept.items()}
            state |= {f"{number}.{key}": np.asarray(x) for key, x in parts.items() if x is not None}
        self.statistics.save(path, state)

    @staticmethod
    def load(path: Path, calibration: Calibration) -> "SavedPass":
        """The pass saved in `path`, or a new one if there is no such file."""
        if not path.exists():
            count = sum(map(len, calibration.passages))
            return SavedPass(CalibrationStatistics(fingerprint(calibration.source), count, {}, {}))
        statistics, state = CalibrationStatistics.load(path)
        count, texts = len(calibration.passages), calibration.passages
        tokens = [*texts, calibration.held_out, calibration.held_out, *texts]
        passages = [
            _passage(state, n, ids) for n, ids in enumerate(tokens) if f"{n}.streams" in state
        ]
        source, converted, *drifting = passages[count:]
        stage, scores = int(state["stage"]), state.get("scores")
        return SavedPass(
            statistics, stage, passages[:count], drifting, [source], [converted], scores
        )


def _passage(state: Arrays, number: int, tokens: list[int]) -> Passage:
    names = [name for name in state if name.startswith(f"{number}.")]
    parts = {name.partition(".")[2]: mx.array(state.pop(name)) for name in names}
    streams, chosen = parts.pop("streams"), parts.pop("chosen", None)
    return Passage(mx.array([tokens]), streams, chosen, {int(n): x for n, x in parts.items()})
