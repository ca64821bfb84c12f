"""What was counted and timed. It is kept in results.json, so one engine can be run again alone."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

FILE = Path(__file__).with_name("results.json")
VERSION = 1


@dataclass
class Results:
    version: int = VERSION
    machine: str = ""
    versions: dict[str, str] = field(default_factory=dict)  # this and the rest by engine
    steps: dict[str, list[dict]] = field(default_factory=dict)
    host_seconds: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def read(cls) -> "Results":
        stored = json.loads(FILE.read_text()) if FILE.exists() else {}
        return cls(**stored) if stored.get("version") == VERSION else cls()

    def write(self) -> None:
        FILE.write_text(json.dumps(asdict(self)).replace('{"model"', '\n{"model"') + "\n")

    def step(
        self, engine: str, model: str, recipe: str, context: int, batch: int = 1, length: int = 1
    ) -> dict | None:
        wanted = model, recipe, context, batch, length
        keys = "model", "recipe", "context", "batch", "length"
        return next((s for s in self.steps[engine] if tuple(map(s.get, keys)) == wanted), None)
