"""Continuing an interrupted conversion: what must not have changed, and what is left to do."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.converter import slices
from mlx_hyds.converter.calibrate.calibrate import Calibration
from mlx_hyds.converter.calibrate.one_pass import weights_left
from mlx_hyds.converter.output import Output, read_journal
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.source import Source, open_source
from mlx_hyds.mac import Mac

FORMATS = "recipe or dtype"  # the journal's key for the digest of the formats


def source_to_continue(path_or_repo: str | Path, revision: str | None, folder: Path) -> Source:
    """Opens the source, at the commit that `folder` was begun from if there is one."""
    journal = read_journal(folder)
    if revision is None and journal.get("repository") == str(path_or_repo):
        revision = str(journal.get("commit"))
    return open_source(path_or_repo, revision)


def notes(plan: Plan) -> dict:
    """What the journal keeps so that the same command makes the same plan again."""
    files, kept = plan.source.checkpoint.files, {}
    if isinstance(files, HubFiles):
        kept = {"repository": files.name, "commit": files.commit}
    if plan.mac:
        return kept | {"ram": plan.mac.ram, "default_limit": plan.mac.default_limit}
    return kept


def mac_to_continue(mac: Mac, folder: Path) -> Mac:
    """`mac` with the default limit that `folder` was begun under, which an update may change."""
    journal = read_journal(folder)
    if journal.get("ram") == mac.ram and type(limit := journal.get("default_limit")) is int:
        return replace(mac, default_limit=min(limit, mac.max_limit))
    return mac


def was_begun_with(plan: Plan, folder: Path) -> bool:
    """Whether `folder` holds an unfinished conversion to this plan's formats."""
    begun = read_journal(folder).get(FORMATS)
    return begun is not None and begun == _formats_digest(plan)


def settings(plan: Plan, calibration: Calibration | None) -> dict[str, str]:
    """Digests of all that decides the output's bytes, under the names that a refusal uses."""
    checkpoint = plan.source.checkpoint
    versions = {shard: checkpoint.files.version(shard) for shard in checkpoint.shards}
    disputed = sorted(checkpoint.superseded & checkpoint.tensors.keys())
    chosen = [(name, checkpoint.tensors[name].file) for name in disputed]
    return {
        "source": _digest([plan.source.raw_config, versions, *chosen]),
        FORMATS: _formats_digest(plan),
        "calibration": _digest(calibration and calibration.digest()),
    }


def remainder(output: Output, calibration: Calibration | None) -> Plan:
    """The output's plan, cut down to the weights that this run has yet to read."""
    plan = output.plan
    if calibration is None or calibration.reused:
        _, left = slices.done_and_left(output)
        names = {each.weight.name for each in left}
    else:
        names = weights_left(calibration.source, output)
    weights = {name: weight for name, weight in plan.weights.items() if name in names}
    return replace(plan, source=replace(plan.source, weights=weights))


def _formats_digest(plan: Plan) -> str:
    formats = {
        name: [each.mode, str(each.dtype), each.bits, each.group_size]
        for name, each in plan.formats.items()
    }
    return _digest([formats, slices.SLICE_WEIGHTS])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
