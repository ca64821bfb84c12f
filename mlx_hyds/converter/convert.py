"""`mlx_hyds.convert`: check the options, make a plan, show it, and carry it out."""

import contextlib
import errno
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub as hub
from rich import progress
from rich.console import Console

from mlx_hyds.checkpoint.formats import FLOATS
from mlx_hyds.checkpoint.hub import HubFiles, explained
from mlx_hyds.converter import report, slices
from mlx_hyds.converter.calibration.calibrate import Calibration, calibration_for
from mlx_hyds.converter.layerwise import layer_bar
from mlx_hyds.converter.output import NOT_THE_MODEL, STATISTICS, Output, require_disk
from mlx_hyds.converter.plan import Plan, plan_to_fit
from mlx_hyds.converter.recipe import BUILT_IN, Recipe, Rule, load_recipe
from mlx_hyds.converter.small_files import card_section, small_files
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.models.budget import DEFAULT_CONTEXT
from mlx_hyds.paths import user_path


def convert(
    hf_path: str | Path,
    mlx_path: str | Path = "mlx_model",
    quantize: bool = False,
    q_group_size: int | None = None,
    q_bits: int | None = None,
    q_mode: str | None = None,
    dtype: str | None = None,
    upload_repo: str | None = None,
    revision: str | None = None,
    dequantize: bool = False,
    quant_predicate: object = None,
    trust_remote_code: bool = False,
    *,
    recipe: str | Path | None = None,
    fit: float | None = None,
    context: int = DEFAULT_CONTEXT,
    calibration: str | Path | None = None,
    dry_run: bool = False,
    keep_source: bool = False,
    quiet: bool = False,
) -> Plan:
    """Convert a folder or hub repository, losslessly unless told otherwise, and return the plan.

    The arguments are the flags of `mlx_hyds convert`. Bad input raises `InputError`, and calling
    again after any interruption continues where it stopped.
    """
    if quant_predicate is not None:
        raise InputError(
            f"use --recipe, a file or one of {', '.join(BUILT_IN)}, not --quant-predicate"
        )
    if trust_remote_code:
        raise InputError("leave --trust-remote-code out: no code from a checkpoint is ever run")
    if sum((quantize, dequantize, recipe is not None, fit is not None)) > 1:
        raise InputError("choose only one of -q, --dequantize, --recipe and --fit")
    if not quantize and (q_group_size, q_bits, q_mode) != (None, None, None):
        raise InputError("--q-bits, --q-group-size and --q-mode need -q")
    if dtype not in (None, *FLOATS):
        raise InputError(f"--dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
    if context < 1:
        raise InputError(f"--context must be a positive number of tokens, not {context}")
    if quantize:
        rule = Rule(("all",), q_mode or "affine", q_bits, q_group_size)
        chosen = _uniform("-q", rule)
    elif dequantize:
        chosen = Recipe("--dequantize", "every matrix unquantized", (Rule(("all",), "plain"),))
    else:
        chosen = load_recipe("lossless" if recipe is None else recipe)

    source = open_source(hf_path, revision)
    with contextlib.closing(source.checkpoint):
        floats = FLOATS[dtype] if dtype else source.dtype
        if fit is None:
            plan = Plan(source, chosen, floats, context)
        else:
            plan = plan_to_fit(source, fit, floats, context)
        calibrating = calibration_for(plan, calibration)
        settings = _settings(plan, None if dry_run else calibrating)
        output = Output(user_path(mlx_path), plan, small_files(plan), settings)
        downloads = _downloads(plan) if keep_source else {}
        if not quiet:
            disk = output.bytes_to_write() + sum(downloads.values())
            print(report.describe(plan, disk, fit, calibrating), flush=True)
        if not dry_run:
            _carry_out(plan, output, calibrating, downloads, upload_repo, quiet)
    return plan


def _uniform(name: str, rule: Rule) -> Recipe:
    wanted = rule.format(FLOATS["bfloat16"])
    if wanted is None or not wanted.quantized:
        raise InputError(f"--q-mode {rule.mode} does not quantize")
    spelled_out = Rule(rule.tensors, **wanted.options)
    return Recipe(
        name, f"every matrix as {wanted}, unless it is that small already", (spelled_out,)
    )


def _settings(plan: Plan, calibration: Calibration | None) -> dict[str, str]:
    """Digests of all that decides the output's bytes, named as a refusal will name them."""
    checkpoint = plan.source.checkpoint
    versions = {shard: checkpoint.files.version(shard) for shard in checkpoint.shards}
    formats = {name: repr(target) for name, target in plan.formats.items()}
    decisive = {
        "source": [plan.source.raw_config, versions],
        "recipe or dtype": [formats, slices.SLICE_WEIGHTS],
        "calibration": calibration and calibration.digest(),
    }
    return {k: hashlib.sha256(json.dumps(v).encode()).hexdigest() for k, v in decisive.items()}


def _downloads(plan: Plan) -> dict[str, int]:
    """What --keep-source has yet to put into the hub's cache, with the sizes."""
    checkpoint, files = plan.source.checkpoint, plan.source.checkpoint.files
    if not isinstance(files, HubFiles):
        raise InputError(f"--keep-source is for hub repositories, and {files.name} is a folder")
    wanted = dict.fromkeys([*files.small_files_read, *checkpoint.shards])
    return {file: files.size(file) for file in wanted if not files.cached(file)}


def _carry_out(
    plan: Plan,
    output: Output,
    calibration: Calibration | None,
    downloads: dict[str, int],
    upload_repo: str | None,
    quiet: bool,
) -> None:
    output.check()
    cache = Path(hub.constants.HF_HUB_CACHE)
    require_disk([(output.folder, output.bytes_to_write()), (cache, sum(downloads.values()))])
    if upload_repo:  # a bad name or token should not show up only after hours of work
        with explained(upload_repo, verb="create"):
            upload_repo = hub.create_repo(upload_repo, exist_ok=True).repo_id
    files = plan.source.checkpoint.files
    try:
        with output.opened():
            for file in downloads:
                assert isinstance(files, HubFiles)
                files.download(file)
            importance = _calibrate(calibration, output, quiet) if calibration else None
            with _progress_bar(plan.total_bytes, quiet) as show:
                slices.write_weights(plan, output, importance, show)
            output.finish()
            if upload_repo:
                with explained(upload_repo, verb="upload to"):
                    hub.upload_folder(
                        repo_id=upload_repo,
                        folder_path=output.folder,
                        ignore_patterns=[*NOT_THE_MODEL, STATISTICS],
                        # mlx-lm loads every shard that it finds, an earlier upload's too.
                        delete_patterns="model*.safetensors",
                    )
            output.forget()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"cannot write to {output.folder}: {error.strerror}; "
            "make room, and the same command will continue"
        ) from None


def _calibrate(calibration: Calibration, output: Output, quiet: bool) -> slices.Importance:
    output.record(output.done)  # without a journal, the next run would refuse what this leaves
    with layer_bar("Calibrating", calibration.source, quiet) as show:
        statistics = calibration.run(output.folder, show)
    if not quiet:
        print(statistics.coverage(), flush=True)
    output.small_files["README.md"] += card_section(
        "Calibration", f"Scales were chosen with {calibration}. {statistics.coverage()}"
    )
    return statistics.importance


@contextlib.contextmanager
def _progress_bar(total: int, quiet: bool) -> Iterator[Callable[[int], None]]:
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), disable=quiet) as bar:

        def show(written: int) -> None:
            if not bar.task_ids:  # what an earlier run wrote must not count toward the speed
                bar.add_task("", total=total, completed=written)
            bar.update(bar.task_ids[0], completed=written)

        yield show
