"""`mlx_hyds.convert`: check the options, make a plan, show it, and carry it out."""

import contextlib
from json import dumps
from pathlib import Path

from mlx_hyds.checkpoint.formats import FLOATS
from mlx_hyds.converter.conversion import (
    Conversion,
    checked_on_this_mac,
    conversion_to_fit,
    source_to_continue,
)
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import BUILT_IN, Recipe, Rule, load_recipe
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac
from mlx_hyds.models.budget import SHORT_CONTEXT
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
    fit: float | bool | None = None,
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
    if not quantize and (q_group_size, q_bits, q_mode) != (None, None, None):
        raise InputError("--q-bits, --q-group-size and --q-mode need -q")
    if dtype not in (None, *FLOATS):
        raise InputError(f"--dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
    if json and not dry_run:
        raise InputError("--json needs --dry-run")
    if context is not None and context < 1:
        raise InputError(f"--context must be a positive number of tokens, not {context}")
    if quantize:
        rule = Rule(("all",), q_mode or "affine", q_bits, q_group_size)
        chosen = _uniform("-q", rule)
    elif dequantize:
        chosen = Recipe("--dequantize", "every matrix unquantized", (Rule(("all",), "plain"),))
    else:
        chosen = load_recipe("lossless" if recipe is None else recipe)

    folder = user_path(mlx_path)
    source = source_to_continue(hf_path, revision, folder)
    with contextlib.closing(source.checkpoint):
        floats = FLOATS[dtype] if dtype else source.dtype
        if mac is None:
            plan = Plan(source, chosen, floats, context or SHORT_CONTEXT)
            plan = plan.made_portable() if portable else plan
            plan = checked_on_this_mac(plan, plan.made_portable, folder)
            job = Conversion(plan, folder, calibration=calibration, keep_source=keep_source)
        else:
            job = conversion_to_fit(
                source,
                folder,
                mac,
                floats,
                context,
                portable=portable,
                calibration=calibration,
                keep_source=keep_source,
            )
        if not quiet:
            print(dumps(job.summary(), indent=2) if json else job.describe(), flush=True)
        if not dry_run:
            job.carry_out(upload_repo, quiet)
    return job.plan


def _uniform(name: str, rule: Rule) -> Recipe:
    wanted = rule.format(FLOATS["bfloat16"])
    if wanted is None or not wanted.quantized:
        raise InputError(f"--q-mode {rule.mode} does not quantize")
    spelled_out = Rule(rule.tensors, **wanted.options)
    return Recipe(
        name, f"every matrix as {wanted}, unless it is that small already", (spelled_out,)
    )
