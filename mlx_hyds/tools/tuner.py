"""Lets this Mac's clock choose among the variants of each kernel, and stores the winners."""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from mlx_hyds.engine.chunks import MAX_CHUNK
from mlx_hyds.models import Config, budget
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import (
    INT8_ALLOWED,
    forget_verdicts,
    kernel_mode,
    read_kernel_mode,
)
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.plugin.load import load, load_lazily
from mlx_hyds.tools.int8_check import check_int8
from mlx_hyds.tuning import int8
from mlx_hyds.tuning.jobs import MAX_LAYERS, Pass, find_jobs
from mlx_hyds.tuning.timer import Clock
from mlx_hyds.tuning.trials import Tuning, run_trials

SECONDS = 60  # after which no trial begins
SHORT, LONG = 4096, 65536
PASSES = (
    *(Pass(rows, context) for rows in (1, 4, 128) for context in (SHORT, LONG)),
    # The fastest expert kernel depends on the rows that an expert gets, so both ends are tuned.
    Pass(budget.BASE_CHUNK, SHORT),
    Pass(MAX_CHUNK, LONG),
    Pass(MAX_ROWS, SHORT, weight=0.1),  # rare, but its rows too must get the same bits
)


def tune(
    network: Network,
    *,
    announce: Callable[[str], object] = lambda stage: None,
    clock: Clock = time.perf_counter,
) -> Tuning | None:
    """Tunes the kernels that `network` runs. None unless they are in use and self-checked.

    Only a few of its layers are read, so it may have been loaded lazily. The winners of other
    models' trials stay.
    """
    if kernel_mode() != "auto":
        return None
    announce("running a layer of each kind")
    jobs = find_jobs(network, passes_for(network.config))
    tuning = run_trials(jobs, clock, SECONDS, announce)
    winners = verdicts.winners()
    for trial in tuning.trials:
        if trial.void:
            continue
        names = {trial.name}
        if not int8.rounds(trial.winner):  # it is the winner too for a model whose int8 is off
            names.add(trial.name.removesuffix(INT8_ALLOWED))
        for name in names:
            winners[name] = trial.winner
            if trial.winner == trial.default:
                del winners[name]
    verdicts.store_winners(winners)
    forget_verdicts()
    return tuning


def passes_for(config: Config) -> list[Pass]:
    """`PASSES`, cut down to the model's context and to this Mac's memory."""
    scratch = MAX_LAYERS * budget.scratch_bytes(config, MAX_CHUNK)  # all the layers' calls are kept
    chunk = MAX_CHUNK if scratch <= budget.usable_bytes() // 2 else budget.BASE_CHUNK
    limit = config.max_position_embeddings
    return [
        each._replace(rows=min(each.rows, chunk, limit), context=min(each.context, limit))
        for each in PASSES
    ]


def say(text: str) -> None:
    print(f"mlx_hyds: {text}", file=sys.stderr, flush=True)


def tune_folder(folder: str | Path) -> bool:
    """Tunes for a new conversion and checks its int8 products. Returns whether it tuned.

    A failure here must not fail the conversion.
    """
    tuning = None
    try:
        read_kernel_mode()
        if kernel_mode() != "auto":
            return False
        say("tuning the kernels on this Mac, which takes a minute or two; Ctrl-C skips it")
        if tuning := tune(load_lazily(Path(folder))):
            won = sum(trial.winner != trial.default and not trial.void for trial in tuning.trials)
            rest = f", and {len(tuning.skipped)} lighter ones had no time" if tuning.skipped else ""
            say(f"a variant beat the default in {won} of {len(tuning.trials)} trials{rest}")
    except (Exception, KeyboardInterrupt) as error:
        reason = str(error) or type(error).__name__
        say(f"the model is ready, but its kernels are not tuned ({reason}): run `mlx_hyds bench`")
    mx.clear_cache()
    _check_folder(folder, int8.trials_in(tuning))
    return tuning is not None


def _check_folder(folder: str | Path, trials: list[str]) -> None:
    """Loads the model to check its int8 products, if they have won a trial."""
    if not int8.winners_to_check(trials):
        return
    try:
        say("int8 products are faster here: loading the model to check them; Ctrl-C skips it")
        say(str(check_int8(load(folder)[0], trials, say)))
    except (Exception, KeyboardInterrupt) as error:
        reason = str(error) or type(error).__name__
        say(f"int8 products stay off until they are checked ({reason}): run `mlx_hyds bench`")
    gc.collect()  # a first run loads the model again
    mx.clear_cache()
