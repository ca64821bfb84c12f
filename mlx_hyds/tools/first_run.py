"""From what the user typed for `--model` to a folder that this Mac is ready to load.

All output goes to standard error, and standard input is left alone: it may hold a prompt.
"""

import contextlib
import os
import sys
from pathlib import Path

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.shards import shard_files
from mlx_hyds.converter import report
from mlx_hyds.converter.convert import Conversion, plan_for_mac
from mlx_hyds.converter.output import read_journal
from mlx_hyds.converter.plan import fit
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.converter.resume import source_to_continue
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac, wired_limit_command, wired_limit_setting
from mlx_hyds.models import Config, budget
from mlx_hyds.parallel import ranks
from mlx_hyds.paths import home, user_path
from mlx_hyds.runtime.folder import find_model, require_enabled
from mlx_hyds.tools.tuner import tune_folder

ALIASES = {
    "flash": "deepseek-ai/DeepSeek-V4-Flash-0731",
    "pro": "deepseek-ai/DeepSeek-V4-Pro-0813",
    "hy4": "tencent/Hy4-preview-FP8",  # half the download of the BF16 release
    "hy4-final": "tencent/Hy4-FP8",
}
TERMINAL = "/dev/tty"


def prepare_model(typed: str, *, yes: bool = False) -> Path:
    """The folder to load for a folder, a hub id or one of `ALIASES`. `yes` asks nothing.

    Call it before anything else: if the user raises Metal's limit, the process starts again.
    """
    require_enabled()
    alone = not ranks.is_distributed()
    model: str | Path = typed
    limit_at_start = wired_limit_setting()
    if typed in ALIASES and not Path(typed).is_dir():
        model = home() / "models" / ALIASES[typed].partition("/")[2]
        if not (model / "config.json").exists():
            if not alone:
                raise InputError(
                    f"--model {typed} is made to fit one Mac: for several, run `mlx_hyds convert "
                    f"--hf-path {ALIASES[typed]}` and name its folder"
                )
            with contextlib.redirect_stdout(sys.stderr):
                _convert(ALIASES[typed], model, yes)
            _restart_if_changed(limit_at_start)  # the plan showed the command, hours ago
    elif read_journal(folder := user_path(typed)) and not (folder / "config.json").exists():
        raise InputError(f"{folder} is an unfinished conversion: repeat the command that began it")
    folder, config = find_model(model)
    if alone:
        _offer_a_higher_limit(folder, config, yes, limit_at_start)
    return folder


def _convert(repo: str, folder: Path, yes: bool) -> None:
    """Shows the plan, and carries it out if the user agrees, or did so before an interruption."""
    print(f"Reading the headers of {repo}...")
    source = source_to_continue(repo, None, folder)
    with contextlib.closing(source.checkpoint):
        conversion = Conversion(plan_for_mac(source, folder, Mac.this(), source.dtype), folder)
        print(f"{conversion.describe()}\n\nThe model goes into {folder}")
        conversion.check()
        if not yes and not read_journal(folder):
            answer = _ask("Download and convert it? [y/N] ")
            if answer is None:
                raise InputError("there is no terminal to ask on: add --yes to accept this plan")
            if answer.lower() not in ("y", "yes"):
                raise InputError("nothing was downloaded")
        print("If this is interrupted, the same command will continue.")
        conversion.carry_out()
    tune_folder(folder)


def _offer_a_higher_limit(folder: Path, config: Config, yes: bool, limit_at_start: str) -> None:
    """If Metal's limit alone keeps the model from running well, says how to raise it."""
    mac = Mac.this()
    weight_bytes = sum((folder / shard).stat().st_size for shard in shard_files(LocalFiles(folder)))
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
        f"Without it, {_cost_of_the_present_limit(plan, mac)}.",
        file=sys.stderr,
    )
    if not yes:
        _ask("Press Enter to go on, with or without it. ")
        _restart_if_changed(limit_at_start)


def _restart_if_changed(limit_at_start: str) -> None:
    """MLX reads Metal's limit only once, so a new one takes a new process."""
    if wired_limit_setting() != limit_at_start:
        os.execv(sys.executable, sys.orig_argv)


def _cost_of_the_present_limit(plan: Plan, mac: Mac) -> str:
    if not plan.streams(mac.limit):
        spare = budget.usable_bytes(mac.limit) - plan.fixed_bytes
        return f"there is room for {plan.cache_size.max_tokens(spare):,} tokens"
    if plan.pool_bytes(mac.limit) <= 0:
        return "the model cannot run"
    return report.streaming_cost(plan, mac.limit)


def _ask(question: str) -> str | None:
    """The line that the user types on the terminal, or None if nobody could see the question."""
    if not sys.stderr.isatty():
        return None
    try:
        with open(TERMINAL, errors="replace") as terminal:
            print(question, end="", file=sys.stderr, flush=True)
            return terminal.readline().strip()
    except OSError:  # a process without a controlling terminal
        return None
