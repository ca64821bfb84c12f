"""`mlx_hyds.convert`: check the options, make a plan, show it, and carry it out."""

import contextlib
import errno
import functools
from collections.abc import Callable
from dataclasses import replace
from json import dumps
from pathlib import Path

import huggingface_hub as hub
import mlx.core as mx

from mlx_hyds.checkpoint.formats import FLOATS
from mlx_hyds.checkpoint.hub import HubFiles, explained
from mlx_hyds.converter import report, resume, slices
from mlx_hyds.converter.calibrate.calibrate import Calibration, calibration_for
from mlx_hyds.converter.calibrate.layerwise import layer_bar
from mlx_hyds.converter.calibrate.one_pass import convert_in_one_pass
from mlx_hyds.converter.output import (
    NOT_THE_MODEL,
    STATISTICS,
    UNFINISHED_STATISTICS,
    Output,
    read_journal,
    require_disk,
)
from mlx_hyds.converter.plan.fit import (
    DEFAULT,
    PREFERENCES,
    plans_to_fit,
    with_spare_memory_as_context,
)
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import BUILT_IN, Recipe, Rule, load_recipe, uniform_recipe
from mlx_hyds.converter.small_files import CARD, card_section, small_files
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac, kept_awake
from mlx_hyds.models.budget import SHORT_CONTEXT
from mlx_hyds.paths import require_connected, user_path
from mlx_hyds.tuning.trellis import TrellisCheck, check_trellis
from mlx_hyds.validation import one_of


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
    fit: float | bool | None = None,
    prefer: str | None = None,
    portable: bool = False,
    context: int | None = None,
    calibration: str | Path | None = None,
    dry_run: bool = False,
    json: bool = False,
    keep_source: bool = False,
    quiet: bool = False,
) -> Plan:
    """Convert a folder or hub repository, losslessly unless told otherwise, and return the plan.

    The arguments are the flags of `mlx_hyds convert`, and `fit=True` means this Mac. Bad input
    raises `InputError`, and calling again after any interruption continues where it stopped.
    """
    if quant_predicate is not None:
        raise InputError(
            f"use --recipe, a file or one of {', '.join(BUILT_IN)}, not --quant-predicate"
        )
    if trust_remote_code:
        raise InputError("leave --trust-remote-code out: no code from a checkpoint is ever run")
    mac = None
    if fit is not None and fit is not False:
        mac = Mac.this() if fit is True else Mac.with_memory(fit)
    if sum((quantize, dequantize, recipe is not None, mac is not None)) > 1:
        raise InputError("choose only one of -q, --dequantize, --recipe and --fit")
    if prefer not in (None, *PREFERENCES):
        raise InputError(f"--prefer must be {one_of(PREFERENCES)}, not {prefer!r}")
    if prefer and mac is None:
        raise InputError("--prefer needs --fit")
    if not quantize and (q_group_size, q_bits, q_mode) != (None, None, None):
        raise InputError("--q-bits, --q-group-size and --q-mode need -q")
    if dtype not in (None, *FLOATS):
        raise InputError(f"--dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
    if json and not dry_run:
        raise InputError("--json needs --dry-run")
    require_context(context)
    if quantize:
        chosen = uniform_recipe(q_mode, q_bits, q_group_size)
    elif dequantize:
        chosen = Recipe("--dequantize", "every matrix unquantized", (Rule(("all",), "plain"),))
    else:
        chosen = load_recipe("lossless" if recipe is None else recipe)

    require_connected(folder := user_path(mlx_path))
    source = resume.source_to_continue(hf_path, revision, folder)
    with contextlib.closing(source.checkpoint):
        floats = FLOATS[dtype] if dtype else source.dtype
        if mac is None:
            plan = Plan(source, chosen, floats, context or SHORT_CONTEXT)
            plan = plan.made_portable() if portable else plan
            (plan,) = _checked_on_this_mac([plan], lambda: [plan.made_portable()], folder)
        else:
            prefer = prefer or DEFAULT
            (plan,) = plans_for_mac(source, folder, mac, floats, context, portable, prefer)
        job = Conversion(plan, folder, calibration=calibration, keep_source=keep_source)
        if not quiet:
            print(dumps(job.summary(), indent=2) if json else job.describe(), flush=True)
        if not dry_run:
            job.carry_out(upload_repo, quiet)
    return job.plan


def require_context(context: int | None) -> None:
    if context is not None and context < 1:
        raise InputError(f"--context must be a positive number of tokens, not {context}")


class Conversion:
    """A plan and the folder that it goes to, to be shown, checked and carried out."""

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        *,
        calibration: str | Path | None = None,
        keep_source: bool = False,
    ) -> None:
        self.plan = plan
        self.calibration = calibration_for(plan, calibration)
        self.output = Output(folder, plan, small_files(plan), resume.notes(plan))
        self.downloads = _downloads(plan) if keep_source else {}

    @property
    def disk_bytes(self) -> int:
        """The disk space still needed, in the folder and in the hub's cache."""
        return self._folder_bytes() + sum(self.downloads.values())

    def _folder_bytes(self) -> int:
        spare = self.calibration.spare_disk_bytes if self.calibration else 0
        saved = self.output.folder / UNFINISHED_STATISTICS
        taken = saved.stat().st_size if saved.exists() else 0
        return self.output.bytes_to_write() + max(spare - taken, 0)

    def describe(self) -> str:
        left, folder = self.remainder(), self.output.folder
        return report.describe(self.plan, self.disk_bytes, self.calibration, left, folder)

    def summary(self) -> dict:
        return report.summary(self.plan, self.disk_bytes, self.calibration, self.remainder())

    def remainder(self) -> Plan | None:
        """What is left of the plan, if the folder holds a conversion that this one continues."""
        if not read_journal(self.output.folder):
            return None
        try:
            self._check_folder()
        except InputError:  # the plan is still shown, and `check` raises this again
            return None
        return resume.remainder(self.output, self.calibration)

    def check(self) -> None:
        """Refuses a calibration that cannot be used, a folder that is taken, or a full disk."""
        self._check_folder()
        cache, downloads = Path(hub.constants.HF_HUB_CACHE), sum(self.downloads.values())
        require_disk([(self.output.folder, self._folder_bytes()), (cache, downloads)])

    def _check_folder(self) -> None:
        self.output.settings = resume.settings(self.plan, self.calibration)
        self.output.check()

    def carry_out(self, upload_repo: str | None = None, quiet: bool = False) -> None:
        """Writes the folder, or what an earlier run left of it to do."""
        self.check()
        if upload_repo:  # a bad name or token should not show up only after hours of work
            with explained(upload_repo, verb="create"):
                upload_repo = hub.create_repo(upload_repo, exist_ok=True).repo_id
        try:
            # An M5 would round the inputs of float32 products to 10 bits, which spoils an inverse.
            with kept_awake(), mx.config.scoped_update(MLX_ENABLE_TF32=0), self.output.opened():
                self._write(quiet)
                if upload_repo:
                    _upload(self.output.folder, upload_repo)
                self.output.forget()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(
                f"cannot write to {self.output.folder}: {error.strerror}; "
                "make room, and the same command will continue"
            ) from None

    def _write(self, quiet: bool) -> None:
        output, files = self.output, self.plan.source.checkpoint.files
        for file in self.downloads:
            assert isinstance(files, HubFiles)
            files.download(file)
        if self.calibration is None:
            slices.write_weights(output, None, quiet)
        else:
            found = self._write_calibrated(self.calibration, quiet)
            output.small_files[CARD] += card_section(
                "Calibration", f"Codes were chosen with {self.calibration}. {found}"
            )
            if not quiet:
                print(found, flush=True)
        output.finish()
        output.hash_shards(quiet)

    def _write_calibrated(self, calibration: Calibration, quiet: bool) -> str:
        """Writes the weights and the statistics, and returns what calibration found, in words."""
        output, statistics = self.output, calibration.reused
        if statistics is None:
            with layer_bar("Converting", calibration.source, quiet) as show:
                return convert_in_one_pass(self.plan, calibration, output, show)
        output.record(output.done)  # without a journal, the next run would refuse the statistics
        statistics.save(output.folder / STATISTICS)
        slices.write_weights(output, statistics.importance, quiet)
        return statistics.coverage()


def plans_for_mac(
    source: Source,
    folder: Path,
    mac: Mac,
    dtype: mx.Dtype,
    context: int | None = None,
    portable: bool = False,
    prefer: str | None = None,
) -> list[Plan]:
    """The plans of `--fit`, or only the one to `prefer`, with their kernels checked here."""
    mac = resume.mac_to_continue(mac, folder)

    def fitted(portable: bool) -> list[Plan]:
        plans = plans_to_fit(source, mac, dtype, context, portable)
        return [plan for plan in plans if prefer in (None, *plan.preferences)]

    return _checked_on_this_mac(fitted(portable), lambda: fitted(True), folder)


def plan_for_recipe(
    source: Source, folder: Path, recipe: Recipe, mac: Mac, context: int | None = None
) -> Plan:
    """The plan of a recipe as it would run on `mac`. Raises if that has less than `context`."""
    plan = with_spare_memory_as_context(Plan(source, recipe, source.dtype), mac)
    if context and plan.context < context:
        raise InputError(
            f"with this recipe there is memory for {plan.context:,} tokens, not {context:,}"
        )
    return _checked_on_this_mac([plan], lambda: [plan.made_portable()], folder)[0]


def _checked_on_this_mac(
    plans: list[Plan], portable: Callable[[], list[Plan]], folder: Path
) -> list[Plan]:
    """`plans`, or the `portable` ones if trellis experts would fail or be slow here.

    A conversion that has begun in `folder` keeps its plan, since timings differ from run to run.
    """
    if read_journal(folder):
        begun = functools.partial(resume.was_begun_with, folder=folder)
        if same := [*filter(begun, plans)]:
            return same
        if not all(plan.portable for plan in plans) and (same := [*filter(begun, portable())]):
            return same
    checked = []
    for plan in plans:
        problem, slowdown = _check_trellis(plan)
        if problem:
            note = f"The experts are affine, because {problem}."
            return [replace(each, notes=(note,)) for each in portable()]
        if slowdown is not None:
            timed = f"a token takes {slowdown:.2f} times as long as affine"
            plan = replace(plan, notes=(f"Trellis kernels pass here, and {timed}.",))
        checked.append(plan)
    return checked


def _check_trellis(plan: Plan) -> TrellisCheck:
    if not plan.trellis_weights:
        return TrellisCheck()
    parameters = {name: (w.shape, plan.formats[name]) for name, w in plan.weights.items()}
    return check_trellis(plan.source.config, parameters)


def _upload(folder: Path, repo: str) -> None:
    with explained(repo, verb="upload to"):
        hub.upload_folder(
            repo_id=repo,
            folder_path=folder,
            ignore_patterns=[*NOT_THE_MODEL, STATISTICS],
            # mlx-lm loads every shard that it finds, an earlier upload's too.
            delete_patterns="model*.safetensors",
        )


def _downloads(plan: Plan) -> dict[str, int]:
    """What --keep-source has yet to put into the hub's cache, with the sizes."""
    checkpoint, files = plan.source.checkpoint, plan.source.checkpoint.files
    if not isinstance(files, HubFiles):
        raise InputError(f"--keep-source is for hub repositories, and {files.name} is a folder")
    wanted = dict.fromkeys([*files.small_files_read, *checkpoint.shards])
    return {file: files.size(file) for file in wanted if not files.cached(file)}
