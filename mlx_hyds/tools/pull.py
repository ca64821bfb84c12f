"""Makes a model that fits this Mac, once the user has seen the plan, and keeps it under a name."""

import contextlib
from pathlib import Path

from rich.filesize import decimal

from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.checkpoint.kept import ALIASES, NAME, folder_named, kept_folder
from mlx_hyds.converter import choices
from mlx_hyds.converter.convert import Conversion, plan_for_recipe, plans_for_mac, require_context
from mlx_hyds.converter.output import read_journal
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.converter.resume import source_to_continue
from mlx_hyds.converter.small_files import Origin
from mlx_hyds.errors import InputError, NoRoom
from mlx_hyds.mac import Mac
from mlx_hyds.paths import user_path
from mlx_hyds.tools.asking import agrees, ask
from mlx_hyds.tools.kept_model import KeptModel, disk_bytes, kept_models
from mlx_hyds.tools.tuner import tune_folder


def pull(
    model: str,
    *,
    name: str | None = None,
    prefer: str | None = None,
    context: int | None = None,
    recipe: str | None = None,
    yes: bool = False,
) -> KeptModel:
    """Converts an alias, a hub id or a folder. A kept model's name stands for what it was made of.

    `yes` asks nothing. A model that has the name already is replaced when the new one is whole.
    """
    require_context(context)
    if prefer and recipe:
        raise InputError("choose only one of --prefer and --recipe")
    chosen_recipe = None if recipe is None else load_recipe(recipe)
    typed, kept = _source_and_place(model, name)
    kept.finish_replacing()
    replaces = kept.ready
    if replaces:
        kept.require_ours()
    folder = kept.remade if replaces or kept.remade.exists() else kept.folder
    print(f"Reading the headers of {typed}...")
    source = source_to_continue(typed, None, folder)
    with contextlib.closing(source.checkpoint):
        files, begun = source.checkpoint.files, bool(read_journal(folder))
        same = isinstance(files, HubFiles) and kept.origin == Origin.of(files)
        if replaces and same and not (prefer or context or recipe or begun):
            print(f"{kept.name} is up to date. To make it again, add --prefer default.")
            return kept
        if chosen_recipe is None:
            plans = plans_for_mac(source, folder, Mac.this(), source.dtype, context, prefer=prefer)
        else:
            plans = [plan_for_recipe(source, folder, chosen_recipe, Mac.this(), context)]
        offers = [Conversion(plan, folder) for plan in plans]
        # Deleting the old model makes room, unless it is the source too.
        spare = disk_bytes(kept.folder) if replaces and not _is_in(typed, kept.folder) else 0
        if begun:
            _check(offers[0], spare)  # a plan that cannot continue it is not worth showing
        print(choices.describe(offers, kept.folder))
        if replaces:
            print(f"It replaces {kept.name} once it is whole.")
        _check(min(offers, key=lambda offer: offer.disk_bytes), spare)  # do not ask in vain
        chosen = offers[0] if yes or begun else _choose(offers)
        if shortage := _check(chosen, spare):
            _make_room(kept, shortage, yes)
        print(choices.describe_chosen(chosen))
        chosen.carry_out()
    kept.finish_replacing()
    tune_folder(kept.folder)
    return kept


def place_for(typed: str) -> KeptModel:
    """Where a hub id or a folder is kept unless it is given a name: under its own last part."""
    path = user_path(typed)
    origin = Origin.of_folder(path) if path.is_dir() else Origin(typed, None)
    kept = KeptModel(folder_named(origin.name.rpartition("/")[2]))
    owner = ALIASES.get(kept.name) if not path.is_dir() else None
    if (holder := (kept.origin and kept.origin.name) or owner) not in (None, origin.name):
        raise InputError(
            f"the name {kept.name} is for {holder}: run `mlx_hyds pull {typed} --name NAME`"
        )
    return kept


def made_from(repo: str) -> KeptModel | None:
    """The one model that is ready and was made from a hub id, under whatever name."""
    made = [kept for kept in kept_models() if kept.ready and kept.origin]
    found = [kept for kept in made if kept.origin and kept.origin.name == repo]
    if len(found) > 1:
        names = ", ".join(kept.name for kept in found)
        raise InputError(f"several models were made from {repo}: name one of {names}")
    return found[0] if found else None


def _source_and_place(model: str, name: str | None) -> tuple[str, KeptModel]:
    if user_path(model).exists() or not NAME.fullmatch(model):
        return model, place_for(model) if name is None else KeptModel(folder_named(name))
    if not (repo := ALIASES.get(model)):
        origin = KeptModel(kept_folder(model)).origin
        if origin is None or origin.commit is None:
            raise InputError(
                f"{model} was not made from the hub: run `mlx_hyds pull FOLDER --name {model}`"
            )
        repo = origin.name
    return repo, KeptModel(folder_named(model if name is None else name))


def _is_in(typed: str, folder: Path) -> bool:
    return user_path(typed).resolve().is_relative_to(folder.resolve())


def _check(offer: Conversion, spare: int) -> NoRoom | None:
    """Refuses an offer that cannot be made, but returns a shortage that `spare` bytes would end."""
    try:
        offer.check()
    except NoRoom as shortage:
        if shortage.missing > spare:
            raise
        return shortage
    return None


def _make_room(kept: KeptModel, shortage: NoRoom, yes: bool) -> None:
    """Only a typed answer gives up the old model: `--yes` was said before this was known."""
    size = decimal(disk_bytes(kept.folder))
    question = f"There is no room for both: {shortage}.\nDelete {kept.name} ({size}) first?"
    if yes or not agrees(question):
        raise InputError(f"{shortage}: make room, or first run `mlx_hyds rm {kept.name}`")
    kept.delete_model()


def _choose(offers: list[Conversion]) -> Conversion:
    """Asks until the answer is an offer's number or name, or a refusal."""
    answers = dict.fromkeys(("", "y", "yes"), offers[0])
    for number, offer in enumerate(offers, 1):
        answers |= dict.fromkeys((str(number), *offer.plan.preferences), offer)
    question = "Press Enter to make it, or type n to stop: "
    if len(offers) > 1:
        others = " or ".join(map(str, range(2, len(offers) + 1)))
        question = f"Press Enter to make 1, or type {others}, or n to stop: "
    while (line := ask(question)) is not None:
        if not line or (answer := line.strip().lower()) in ("n", "no", "q"):
            raise InputError("nothing was downloaded or changed")
        if answer in answers:
            return answers[answer]
    advice = "the first, or --yes and --prefer NAME for another" if len(offers) > 1 else "it"
    raise InputError(f"there is no terminal to ask on: add --yes to make {advice}")
