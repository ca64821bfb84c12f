from devtools.drafting import drafting_model
from devtools.engines import Client, tick
from devtools.graphcount.waits import counting_waits
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.options import Sampling
from mlx_hyds.engine.scheduler import Scheduler


def test_the_host_waits_for_the_gpu_once_in_a_round_of_drafts():
    model = drafting_model("deepseek_v4", "dspark")
    model.draft_depth = 3
    scheduler = Scheduler(model, MemoryBudget.measure(model, None))
    client = Client(scheduler, range(20), max_tokens=200, sampling=Sampling())
    for _ in range(8):
        tick(scheduler)
    before = client.generation.statistics.drafts.rounds
    with counting_waits() as waits:
        for _ in range(4):
            tick(scheduler)
    assert waits.count == client.generation.statistics.drafts.rounds - before > 0
