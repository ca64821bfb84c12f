"""How often the engine waits for the GPU in a round of drafts. That needs tokens, so it is run."""

from devtools.drafting import drafting_model
from devtools.engines import Client, tick
from devtools.graphcount.waits import counting_waits
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.options import Sampling
from mlx_hyds.engine.scheduler import Scheduler

TICKS = 8


def waits_per_round(drafts: int) -> float:
    model = drafting_model("deepseek_v4", "dspark")
    model.draft_depth = drafts
    scheduler = Scheduler(model, MemoryBudget.measure(model, None))
    client = Client(scheduler, range(20), max_tokens=200, sampling=Sampling())
    for _ in range(TICKS):
        tick(scheduler)
    before = client.generation.statistics.drafts.rounds
    with counting_waits() as waits:
        for _ in range(TICKS):
            tick(scheduler)
    return waits.count / (client.generation.statistics.drafts.rounds - before)
