import pytest

from devtools.drafting import drafting_model
from devtools.engines import Client, tick
from devtools.graphcount.waits import counting_waits
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.options import Sampling
from mlx_hyds.engine.scheduler import Scheduler


@pytest.mark.parametrize("requests", [1, 3])
def test_the_host_waits_for_the_gpu_once_in_a_round_of_drafts(requests):
    model = drafting_model("deepseek_v4", "dspark")
    model.draft_depth = 3
    scheduler = Scheduler(model, MemoryBudget.measure(model, None))
    client, *_ = [Client(scheduler, range(20 + n), 200, Sampling()) for n in range(requests)]
    for _ in range(8):
        tick(scheduler)
    before = client.generation.statistics.drafts.rounds
    with counting_waits() as waits:
        for _ in range(4):
            tick(scheduler)
    assert waits.count == client.generation.statistics.drafts.rounds - before > 0
