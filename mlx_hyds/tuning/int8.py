"""Which models may run on int8 products on this Mac: those whose predictions were checked here.

An approval is stored beside the winners, and never in the model's folder, which may be read-only
or come from another Mac. It is for one checkpoint, wherever that lies, and for these kernels.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress

from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import INT8_ALLOWED
from mlx_hyds.ops.runtime.kernel import sources_digest
from mlx_hyds.ops.runtime.launcher import Variant
from mlx_hyds.tuning.trials import Tuning


def rounds(variant: str) -> bool:
    """Whether the variant of this name multiplies int8."""
    return Variant(int8=True).name in variant.split()


def op_of(trial: str) -> str:
    return trial.split()[0]


def winners() -> dict[str, str]:
    """The stored winners that multiply int8, by trial."""
    return {trial: variant for trial, variant in verdicts.winners().items() if rounds(variant)}


def trials_in(tuning: Tuning | None) -> list[str]:
    """The names of a model's trials that int8 could win."""
    trials = [] if tuning is None else tuning.trials
    return [trial.name for trial in trials if trial.name.endswith(INT8_ALLOWED)]


def winners_to_check(trials: list[str]) -> dict[str, str]:
    """The int8 winners of `trials`, each also standing in for the other trials of its op.

    Long and short chunks have separate winners, and one passage does not meet them all.
    """
    won = {trial: variant for trial, variant in winners().items() if trial in trials}
    by_op = {op_of(trial): variant for trial, variant in won.items()}
    return {trial: by_op[op_of(trial)] for trial in trials if op_of(trial) in by_op} | won


def approve(checkpoint: str, unchecked: Iterable[str]) -> None:
    """Holds until int8 wins one of the `unchecked` trials, as in the tuning of another model."""
    verdicts.write(_file(checkpoint), json.dumps({"unchecked": sorted(unchecked)}))


def withdraw(checkpoint: str) -> None:
    if verdicts.read(_file(checkpoint)):
        verdicts.write(_file(checkpoint), "")


def approved(checkpoint: str) -> bool:
    with suppress(ValueError, TypeError, KeyError):  # there is none, or it is damaged
        return (
            winners().keys().isdisjoint(json.loads(verdicts.read(_file(checkpoint)))["unchecked"])
        )
    return False


def _file(checkpoint: str) -> str:
    digest = hashlib.sha256(f"{checkpoint} {sources_digest()}".encode()).hexdigest()
    return f"int8-{digest[:24]}.json"
