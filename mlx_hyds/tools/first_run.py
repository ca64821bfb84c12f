"""From what the user typed for `--model` to a folder that this Mac is ready to load.

All output goes to standard error, and standard input is left alone: it may hold a prompt.
"""

import contextlib
import os
import sys
from pathlib import Path

from mlx_hyds.checkpoint.hub import whole_snapshot
from mlx_hyds.checkpoint.kept import ALIASES, NAME, folder_named, kept_folder
from mlx_hyds.checkpoint.shards import shard_bytes
from mlx_hyds.converter import report
from mlx_hyds.converter.output import read_journal
from mlx_hyds.converter.plan import fit
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac, wired_limit_command, wired_limit_setting
from mlx_hyds.models import Config, budget
from mlx_hyds.parallel import ranks
from mlx_hyds.paths import require_connected, user_path
from mlx_hyds.runtime.folder import find_model, require_enabled
from mlx_hyds.tools.asking import ask
from mlx_hyds.tools.kept_model import KeptModel
from mlx_hyds.tools.pull import made_from, place_for, pull


def prepare_model(typed: str, *, prefer: str | None = None, yes: bool = False) -> Path:
    """The folder to load for `--model`. The arguments are those of `obtain_model`.

    Call it before anything else: if the user raises Metal's limit, the process starts again.
    """
    require_enabled()
    limit_at_start = wired_limit_setting()
    folder, config = find_model(obtain_model(typed, prefer=prefer, yes=yes))
    if not ranks.is_distributed():
        _restart_if_changed(limit_at_start)  # a plan may have shown the command, hours ago
        _offer_a_higher_limit(folder, config, yes, limit_at_start)
    return folder


def obtain_model(typed: str, *, prefer: str | None = None, yes: bool = False) -> str | Path:
    """What `find_model` takes for a folder, a kept model's name, an alias or a hub id.

    An alias or a hub id is pulled on first use: `prefer` picks the model, and `yes` asks nothing.
    """
    require_connected(path := user_path(typed))
    if path.exists():
        return _as_it_is(path, prefer)
    if NAME.fullmatch(typed):
        kept = KeptModel(folder_named(typed))
    elif ranks.is_distributed() or (not prefer and whole_snapshot(typed)):
        return typed  # it runs as it is, from the hub's cache
    else:
        kept = made_from(typed) or place_for(typed)
    kept.finish_replacing()
    if kept.ready:
        if prefer:
            _require_made_for(prefer, kept)
    elif NAME.fullmatch(typed) and typed not in ALIASES:
        return _as_it_is(kept_folder(typed), prefer)
    elif ranks.is_distributed():
        raise InputError(
            f"--model {typed} is made to fit one Mac: for several, run `mlx_hyds convert "
            f"--hf-path {ALIASES[typed]}` and name its folder"
        )
    else:
        with contextlib.redirect_stdout(sys.stderr):
            pull(typed, prefer=prefer, yes=yes)
    return kept.folder


def _as_it_is(folder: Path, prefer: str | None) -> Path:
    if read_journal(folder) and not (folder / "config.json").exists():
        raise InputError(f"{folder} is an unfinished conversion: repeat the command that began it")
    if prefer:
        raise InputError(
            f"--prefer is for a first run: {folder} would run as it is, "
            "and `mlx_hyds pull --prefer` makes another model of it"
        )
    return folder


def _require_made_for(prefer: str, kept: KeptModel) -> None:
    """Another model is never made in its place: that would take the whole download again."""
    if prefer not in kept.preferences:
        raise InputError(
            f"{kept.name} was not made with --prefer {prefer}: leave that out to use it, "
            f"or make it again with `mlx_hyds pull {kept.name} --prefer {prefer}`"
        )


def _offer_a_higher_limit(folder: Path, config: Config, yes: bool, limit_at_start: str) -> None:
    """If Metal's limit alone keeps the model from running well, says how to raise it."""
    mac = Mac.this()
    weight_bytes = shard_bytes(folder)
    cache = budget.cache_bytes(config, budget.SHORT_CONTEXT)
    comfortable = budget.least_bytes(config, weight_bytes) + cache
    if mac.limit >= mac.max_limit or comfortable <= budget.usable_bytes(mac.limit):
        return
    source = open_source(folder)
    source.checkpoint.close()
    plan = Plan(source, load_recipe("lossless"), source.dtype)
    plan = fit.with_spare_memory_as_context(plan, mac)
    if plan.streaming_limit and not plan.pool_bytes(mac.limit) <= 0 < plan.pool_bytes(
        mac.max_limit
    ):
        return  # it streams either way
    print(
        f"Metal's memory limit is too low for this model. For {plan.context:,} tokens of context, "
        "run this in another terminal (it lasts until the Mac restarts):\n\n"
        f"    {wired_limit_command(report.wired_limit(plan))}\n\n"
        f"Without it, {_cost_of_the_present_limit(plan, mac, folder)}.",
        file=sys.stderr,
    )
    if not yes:
        ask("Press Enter to go on, with or without it. ")
        _restart_if_changed(limit_at_start)


def _restart_if_changed(limit_at_start: str) -> None:
    """MLX reads Metal's limit only once, so a new one takes a new process."""
    if wired_limit_setting() != limit_at_start:
        os.execv(sys.executable, sys.orig_argv)


def _cost_of_the_present_limit(plan: Plan, mac: Mac, folder: Path) -> str:
    if not plan.streams(mac.limit):
        spare = budget.usable_bytes(mac.limit) - plan.fixed_bytes
        return f"there is room for {plan.cache_size.max_tokens(spare):,} tokens"
    if plan.pool_bytes(mac.limit) <= 0:
        return "the model cannot run"
    return report.streaming_cost(plan, mac.limit, folder)
