"""What drafting has achieved."""

from dataclasses import dataclass


@dataclass
class Stats:
    """A round counts once it is over, so the last one of a reply is left out."""

    steps: int = 0  # one-token passes, without drafts
    rounds: int = 0  # passes that verified drafts
    drafted: int = 0
    accepted: int = 0
    round_seconds: float = 0.0
    step_seconds: float | None = None  # of one step; a fixed depth may leave it unmeasured

    @property
    def tokens(self) -> int:
        return self.steps + self.rounds + self.accepted

    @property
    def acceptance(self) -> float:
        return self.accepted / max(self.drafted, 1)

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / max(self.steps + self.rounds, 1)

    @property
    def gain(self) -> float | None:
        """The speed, over that of steps alone."""
        if not self.rounds or not self.step_seconds:
            return None
        return self.tokens / (self.steps + self.round_seconds / self.step_seconds)

    def __str__(self) -> str:
        if not self.rounds:
            return "no drafts"
        text = f"{self.acceptance:.0%} of drafts accepted, {self.tokens_per_pass:.2f} tokens a pass"
        return text if self.gain is None else f"{text}, {self.gain:.2f}x speed"
