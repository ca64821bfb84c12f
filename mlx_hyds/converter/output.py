"""The output folder: laid out in advance, filled in place, and resumable from a journal.

config.json comes last, and nothing loads without it.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from mlx_hyds.atomic import STAGING, atomic_write
from mlx_hyds.checkpoint import digests
from mlx_hyds.checkpoint.files import encode_json, parse_json
from mlx_hyds.checkpoint.formats import Packed, Shape, raw_bytes
from mlx_hyds.checkpoint.header import INDEX, LABELS, Tensor, lay_out_shard, make_index, shard_name
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.errors import InputError, NoRoom
from mlx_hyds.mac import available_disk

JOURNAL = "unfinished-conversion.json"
JOURNAL_VERSION = 2
STATISTICS = "calibration.npz"
UNFINISHED_STATISTICS = "unfinished-calibration.npz"
SHARD_BYTES = 5 * 2**30  # as in mlx-lm; a larger weight gets a shard to itself
# Finder adds `.DS_Store` to any folder that it shows, and `._*` holds macOS's attributes on exFAT.
NOT_THE_MODEL = (JOURNAL, f"{STAGING}*", ".DS_Store", "._*")


def read_journal(folder: Path) -> dict:
    """The journal of an unfinished conversion, or an empty table."""
    path = folder / JOURNAL
    return parse_json(path.read_bytes(), str(path)) if path.exists() else {}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[int]:
    """A folder's descriptor, for one writer. The lock ends with the process, even a killed one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another conversion is writing to {folder}") from None
        yield descriptor
    finally:
        os.close(descriptor)


class Output:
    """The shards and small files of a plan, and how much of them `folder` already holds."""

    def __init__(
        self, folder: Path, plan: Plan, small_files: Mapping[str, bytes], notes: dict
    ) -> None:
        self.folder, self.plan = folder, plan
        self.settings: dict[str, str] = {}  # digests that must match for a run to continue
        self.notes = notes  # the journal's other entries, which are not compared
        self.headers, self.tensors = _lay_out(plan)
        self.sizes = {file: len(header) for file, header in self.headers.items()}
        for tensor in self.tensors.values():
            self.sizes[tensor.file] += tensor.nbytes
        self.small_files = {INDEX: encode_json(make_index(self.tensors)), **small_files}
        self.done = 0  # slices, or stages of a calibrated conversion, that are on the disk
        self._descriptors: dict[str, int] = {}
        self._unwritten = {file: self.sizes[file] - len(x) for file, x in self.headers.items()}

    def check(self) -> None:
        """Refuses a folder that is neither empty nor ours to continue, and reads `done`."""
        held = {path.name for path in self.folder.iterdir()} if self.folder.exists() else set()
        if JOURNAL in held:
            journal = read_journal(self.folder)
            if journal.get("version") != JOURNAL_VERSION:
                raise InputError(
                    f"{self.folder} holds an unfinished conversion by another version of mlx_hyds: "
                    "finish it with that version, or remove that folder and start again"
                )
            if other := [key for key, value in self.settings.items() if journal.get(key) != value]:
                raise InputError(
                    f"{self.folder} holds an unfinished conversion with another {other[0]}: "
                    "repeat the command that began it, or remove that folder"
                )
            if type(journal.get("done")) is not int or journal["done"] < 0:
                raise InputError(f"{self.folder / JOURNAL} is damaged")
            self.done = journal["done"]
            held -= {*self.sizes, *self.small_files, STATISTICS, UNFINISHED_STATISTICS}
        foreign = sorted(n for n in held if not any(fnmatch(n, each) for each in NOT_THE_MODEL))
        if foreign:
            raise InputError(
                f"{self.folder} already holds {foreign[0]!r}: move it, or choose another folder"
            )

    def bytes_to_write(self) -> int:
        """The disk that is still needed: shards are sparse until they are filled."""
        begun = [path for file in self.sizes if (path := self.folder / file).exists()]
        total = sum(self.sizes.values()) + sum(map(len, self.small_files.values()))
        return max(0, total - sum(path.stat().st_blocks * 512 for path in begun))

    def lost_shards(self) -> set[str]:
        """The shards that are absent or cut short, whatever the journal says."""
        paths = {file: self.folder / file for file in self.sizes}
        return {f for f, p in paths.items() if not p.exists() or p.stat().st_size != self.sizes[f]}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Creates and locks the folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder) as self._directory:
            self.check()  # again, now that nobody else can change it
            for abandoned in self.folder.glob(f"{STAGING}*"):
                abandoned.unlink()
            self._hashing = ThreadPoolExecutor(digests.THREADS, "hash")
            try:
                yield
            finally:
                self._hashing.shutdown(cancel_futures=True)
                while self._descriptors:
                    os.close(self._descriptors.popitem()[1])

    def begin(self, done: int) -> None:
        """Opens the shards for writing, and records `done` as the point to continue from."""
        self.record(done)
        (self.folder / "config.json").unlink(missing_ok=True)
        for file, header in self.headers.items():
            descriptor = os.open(self.folder / file, os.O_WRONLY | os.O_CREAT, 0o666)
            self._descriptors[file] = descriptor
            _write_all(descriptor, memoryview(header), 0)
            os.ftruncate(descriptor, self.sizes[file])

    def write(self, weight: Weight, start: int, rows: Packed) -> None:
        """Writes evaluated `rows` into their shard, from row `start` of `weight`."""
        names = rows.format.arrays(weight.name, weight.shape)
        for name, array in zip(names, rows.arrays, strict=True):
            tensor = self.tensors[name]
            per_matrix = name.endswith(".channel_scales")
            row = start // weight.shape[-2] if per_matrix else start
            offset = tensor.offset + row * tensor.row_bytes
            _write_all(self._descriptors[tensor.file], raw_bytes(array).data, offset)
            self._unwritten[tensor.file] -= array.nbytes
            if not self._unwritten[tensor.file]:  # now, while the page cache still holds it
                path = self.folder / tensor.file
                self._hashing.submit(digests.digest, path, digests.Stamp.of(path))

    def record(self, done: int) -> None:
        """Flushes the shards to the drive, and only then writes `done` into the journal."""
        for descriptor in self._descriptors.values():
            os.fsync(descriptor)
        # On macOS that stops at the drive's own cache, which may store the journal first.
        if full_flush := getattr(fcntl, "F_FULLFSYNC", None):
            with contextlib.suppress(OSError):  # a network share may refuse it
                fcntl.fcntl(self._directory, full_flush)
        journal = {"version": JOURNAL_VERSION, **self.settings, **self.notes, "done": done}
        self._put(JOURNAL, encode_json(journal))
        self.done = done

    def finish(self) -> None:
        """Writes the small files, config.json last."""
        for file in sorted(self.small_files, key=lambda file: file == "config.json"):
            self._put(file, self.small_files[file])

    def hash_shards(self, quiet: bool) -> None:
        """Hashes the shards now, so that saving a prompt cache never has to.

        `write` has started on all but those that an earlier run began.
        """
        self._hashing.shutdown()
        paths = [self.folder / file for file in self.sizes]
        digests.digests({path: digests.Stamp.of(path) for path in paths}, quiet=quiet)

    def forget(self) -> None:
        """Deletes the journal, which marks the conversion as finished."""
        (self.folder / JOURNAL).unlink()

    def _put(self, file: str, data: bytes) -> None:
        with atomic_write(self.folder / file) as stream:
            stream.write(data)
        os.fsync(self._directory)


def require_disk(needs: list[tuple[Path, int]]) -> None:
    """Refuses if the disks lack room for these (folder, bytes). A folder need not exist yet."""
    totals: dict[int, int] = {}
    for folder, size in needs:
        existing = next(p for p in (folder.absolute(), *folder.absolute().parents) if p.exists())
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        totals[disk] = totals.get(disk, 0) + size
        if totals[disk] > free and totals[disk] > (free := available_disk(existing)):
            raise NoRoom(
                f"the disk of {folder} has {free / 1e9:.1f} GB free, "
                f"and this needs {totals[disk] / 1e9:.1f} GB",
                missing=totals[disk] - free,
            )


def _lay_out(plan: Plan) -> tuple[dict[str, bytes], dict[str, Tensor]]:
    """Each shard's header, and each tensor's place."""
    shards: list[dict[str, tuple[str, Shape]]] = []
    used = 0
    for name, weight in plan.weights.items():
        if not shards or used + plan.nbytes(weight) > SHARD_BYTES:
            shards.append({})
            used = 0
        arrays = plan.formats[name].arrays(name, weight.shape)
        shards[-1] |= {part: (LABELS[dtype], shape) for part, (dtype, shape) in arrays.items()}
        used += plan.nbytes(weight)
    headers: dict[str, bytes] = {}
    tensors: dict[str, Tensor] = {}
    for number, contents in enumerate(shards):
        file = shard_name(number, len(shards))
        headers[file], placed = lay_out_shard(file, contents)
        tensors |= placed
    return headers, tensors


def _write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while len(data):
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count
