"""Our models at real size, as the converter would write them."""

import contextlib
import os
from pathlib import Path
from unittest.mock import patch

from devtools.releases import load
from mlx_hyds.converter.output import Output
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.converter.small_files import small_files
from mlx_hyds.converter.source import open_source

from .session import Session

LONGEST = 2**20 - 8192  # the whole context, less room for the steps that are counted

# A Mac that holds any of the models, without the self-check, which would have to compute.
ENVIRONMENT = {"MLX_HYDS_KERNELS": "on", "MLX_HYDS_MEMORY_GB": "4096", "MLX_HYDS_DRAFT": "0"}


def hollow_conversion(release: Path, recipe: str, folder: Path) -> Plan:
    """All that converting `release` writes, except the tensors' bytes."""
    source = open_source(release, None)
    with contextlib.closing(source.checkpoint):
        plan = Plan(source, load_recipe(recipe), source.dtype)
        output = Output(folder, plan, small_files(plan), {})
        with output.opened():
            output.begin(0)
            output.finish()
            output.forget()
    return plan


class Ours:
    def __init__(self, folder: Path) -> None:
        with patch.dict(os.environ, ENVIRONMENT):
            self.model = load(folder, lazy=True)

    def at(self, context: int, batch: int = 1) -> Session:
        """With a prompt of `context` tokens in each row, and four tokens decoded after it."""
        cache = self.model.make_cache()
        session = Session(lambda ids: self.model(ids, cache), self.model, cache)
        # A cache's state is buffers and offsets, so it can skip ahead. It then passes a snapshot,
        # for the buffers of those to grow as well.
        start = max(context - self.model.config.snapshot_interval, 0)
        session.advance(batch, 1)
        for row in cache[0].rows:
            row.computed = start
        for length in (context - start, 1, 1, 1, 1):
            session.advance(batch, length)
        return session
