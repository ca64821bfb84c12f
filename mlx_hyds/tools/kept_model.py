"""A model in the models folder: what it is, and how it is replaced or deleted.

A model is remade in a hidden folder beside its own, and the two are swapped once that is whole.
"""

from dataclasses import dataclass
from pathlib import Path

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.header import INDEX
from mlx_hyds.checkpoint.kept import NAME, models_folder, name_of
from mlx_hyds.converter.output import (
    JOURNAL,
    NOT_THE_MODEL,
    STATISTICS,
    UNFINISHED_STATISTICS,
    locked,
    read_journal,
)
from mlx_hyds.converter.small_files import CARD, FITTED, WRITTEN, Origin, copies_in, origin_of
from mlx_hyds.errors import InputError


@dataclass(frozen=True)
class KeptModel:
    folder: Path

    @property
    def name(self) -> str:
        return name_of(self.folder)

    @property
    def remade(self) -> Path:
        """Where its replacement is written."""
        return self.folder.with_name(f".{self.folder.name}.new")

    @property
    def _retired(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.old")

    @property
    def ready(self) -> bool:
        return (self.folder / "config.json").exists()

    @property
    def origin(self) -> Origin | None:
        """What it was converted from, or is being. None if mlx_hyds did not make it."""
        if not self.ready and (journal := read_journal(self.folder)):
            return Origin(journal.get("repository", ""), journal.get("commit"))
        return origin_of(self.folder)

    @property
    def preferences(self) -> list[str]:
        """Each `--prefer` that would have made it."""
        return (LocalFiles(self.folder).read_json(FITTED) or {}).get("preferences", [])

    @property
    def nbytes(self) -> int:
        """The disk that the converter's files take, with those of an unfinished replacement."""
        return sum(map(disk_bytes, self._folders()))

    def require_ours(self) -> None:
        """Refuses a folder that mlx_hyds may neither replace nor delete."""
        if self.folder.is_symlink():
            target = self.folder.resolve()
            raise InputError(f"{self.folder} is your own link to {target}: remove it yourself")
        if self.origin is None and _converter_files(self.folder):
            raise InputError(f"mlx_hyds did not make {self.folder}: move or delete it yourself")

    def finish_replacing(self) -> None:
        """Puts a whole replacement in place, with the user's own files. A crash loses nothing."""
        if (self.remade / "config.json").exists() and not read_journal(self.remade):
            if self.folder.exists():
                self.folder.rename(self._retired)
            self.remade.rename(self.folder)
        if self._retired.exists():
            for path in {*self._retired.iterdir()} - {*_converter_files(self._retired)}:
                if not (self.folder / path.name).exists():
                    path.rename(self.folder / path.name)
            _delete(self._retired)

    def delete_model(self) -> None:
        """Deletes the model's own files, and keeps a replacement that was begun."""
        self.require_ours()
        _delete(self.folder)

    def delete(self) -> list[Path]:
        """Deletes all that the converter wrote. Returns the user's files, which stay."""
        self.require_ours()
        for folder in self._folders():
            _delete(folder)
        return [path for folder in self._folders() for path in sorted(folder.iterdir())]

    def _folders(self) -> list[Path]:
        return [each for each in (self.remade, self._retired, self.folder) if each.is_dir()]


def kept_models() -> list[KeptModel]:
    """By name. One whose only trace is an unfinished replacement counts too."""
    paths = [path for path in models_folder().glob("*") if path.is_dir() or path.is_symlink()]
    names = {
        path.name[1:].removesuffix(".new") if path.match(".*.new") else path.name for path in paths
    }
    models = (KeptModel(models_folder() / name) for name in filter(NAME.fullmatch, names))
    return sorted(models, key=lambda model: model.name)


def disk_bytes(folder: Path) -> int:
    """The blocks that a folder's model takes: unfinished shards are sparse."""
    return sum(path.lstat().st_blocks * 512 for path in _converter_files(folder))


def _converter_files(folder: Path) -> list[Path]:
    """The files of a converted folder that are the converter's, or Finder's, and not the user's."""
    own = {INDEX, STATISTICS, UNFINISHED_STATISTICS, *WRITTEN, *copies_in(folder)}
    patterns = "model-?????-of-?????.safetensors", *NOT_THE_MODEL
    known = (
        path for path in folder.glob("*") if path.name in own or any(map(path.match, patterns))
    )
    return [path for path in known if not path.is_dir()]


def _delete(folder: Path) -> None:
    """config.json goes first, so that nothing loads the rest, and last what shows it as ours."""
    order = {"config.json": -1, CARD: 1, JOURNAL: 1}
    with locked(folder):
        for path in sorted(_converter_files(folder), key=lambda path: order.get(path.name, 0)):
            path.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
