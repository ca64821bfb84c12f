"""From what the user typed for `--model` to a folder that this Mac is ready to load.

All output goes to standard error, and standard input is left alone: it may hold a prompt.
"""

import contextlib
import os
import sys
import termios
from pathlib import Path

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.shards import shard_bytes
from mlx_hyds.converter import choices, report
from mlx_hyds.converter.convert import Conversion, plans_for_mac
from mlx_hyds.converter.output import read_journal
from mlx_hyds.converter.plan import fit
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.converter.resume import source_to_continue
from mlx_hyds.converter.small_files import FITTED
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac, wired_limit_command, wired_limit_setting
from mlx_hyds.models import Config, budget
from mlx_hyds.parallel import ranks
from mlx_hyds.paths import home, user_path
from mlx_hyds.runtime.folder import find_model, require_enabled
from mlx_hyds.tools.tuner import tune_folder
from mlx_hyds.validation import one_of

ALIASES = {
    "flash": "deepseek-ai/DeepSeek-V4-Flash-0731",
    "pro": "deepseek-ai/DeepSeek-V4-Pro-0813",
    "hy4": "tencent/Hy4-preview-FP8",  # half the download of the BF16 release
    "hy4-final": "tencent/Hy4-FP8",
}
TERMINAL = "/dev/tty"


def prepare_model(typed: str, *, prefer: str | None = None, yes: bool = False) -> Path:
    """The folder to load for a folder, a hub id or one of `ALIASES`.

    On an alias's first use, `prefer` picks the model to make, and `yes` asks nothing.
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
                _convert(ALIASES[typed], model, prefer, yes)
            _restart_if_changed(limit_at_start)  # the plan showed the command, hours ago
        elif prefer:
            _require_made_for(prefer, model)
    elif prefer:
        raise InputError(
            f"--prefer is for {one_of(ALIASES)}: {typed} would run as it is, "
            "and `mlx_hyds convert --fit --prefer` makes another model of it"
        )
    elif read_journal(folder := user_path(typed)) and not (folder / "config.json").exists():
        raise InputError(f"{folder} is an unfinished conversion: repeat the command that began it")
    folder, config = find_model(model)
    if alone:
        _offer_a_higher_limit(folder, config, yes, limit_at_start)
    return folder


def _require_made_for(prefer: str, folder: Path) -> None:
    """Another model is never made in its place: that would take the whole download again."""
    fitted = LocalFiles(folder).read_json(FITTED) or {}
    if prefer not in fitted.get("preferences", ()):
        raise InputError(
            f"{folder} was not made with --prefer {prefer}: leave that out to use it, "
            "or remove the folder to download and convert again"
        )


def _convert(repo: str, folder: Path, prefer: str | None, yes: bool) -> None:
    """Makes the model that the user chooses, or chose before an interruption."""
    print(f"Reading the headers of {repo}...")
    source = source_to_continue(repo, None, folder)
    with contextlib.closing(source.checkpoint):
        plans = plans_for_mac(source, folder, Mac.this(), source.dtype, prefer=prefer)
        offers = [Conversion(plan, folder) for plan in plans]
        if begun := read_journal(folder):
            offers[0].check()  # a plan that cannot continue it is not worth showing
        print(choices.describe(offers))
        min(offers, key=lambda offer: offer.disk_bytes).check()  # do not ask in vain
        chosen = offers[0] if yes or begun else _choose(offers)
        chosen.check()
        print(choices.describe_chosen(chosen))
        chosen.carry_out()
    tune_folder(folder)


def _choose(offers: list[Conversion]) -> Conversion:
    """Asks until the answer is an offer's number or name, or a refusal."""
    answers = dict.fromkeys(("", "y", "yes"), offers[0])
    for number, offer in enumerate(offers, 1):
        answers |= dict.fromkeys((str(number), *offer.plan.preferences), offer)
    question = "Press Enter to download it, or type n to stop: "
    if len(offers) > 1:
        others = " or ".join(map(str, range(2, len(offers) + 1)))
        question = f"Press Enter to download and make 1, or type {others}, or n to stop: "
    while (line := _ask(question)) is not None:
        if not line or (answer := line.strip().lower()) in ("n", "no", "q"):
            raise InputError("nothing was downloaded")
        if answer in answers:
            return answers[answer]
    advice = "the first, or --yes and --prefer NAME for another" if len(offers) > 1 else "it"
    raise InputError(f"there is no terminal to ask on: add --yes to make {advice}")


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
        _ask("Press Enter to go on, with or without it. ")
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


def _ask(question: str) -> str | None:
    """The line typed on the terminal, empty after Ctrl-D, or None if nobody sees the question."""
    if not sys.stderr.isatty():
        return None
    try:
        with open(TERMINAL, errors="replace") as terminal:
            termios.tcflush(terminal, termios.TCIFLUSH)  # an Enter pressed earlier is no consent
            print(question, end="", file=sys.stderr, flush=True)
            line = terminal.readline()
            if not line:
                print(file=sys.stderr)  # Ctrl-D echoes no newline
            return line
    except (OSError, termios.error):  # a process without a controlling terminal
        return None
