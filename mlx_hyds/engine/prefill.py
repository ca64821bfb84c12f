"""Runs a prompt in chunks, and pauses between a chunk's layers so that others need not wait."""

from collections.abc import Callable, Generator, Iterator
from functools import partial

import mlx.core as mx

from mlx_hyds.cache import Cache, Step
from mlx_hyds.cache.buffers import SLACK
from mlx_hyds.engine.disk_cache import MIN_TOKENS, DiskCache, TailKind
from mlx_hyds.engine.events import Logprobs, PromptLogprobs
from mlx_hyds.engine.generation import Generation
from mlx_hyds.engine.sampling import score
from mlx_hyds.errors import GarbageError
from mlx_hyds.models.fill import fill_cache
from mlx_hyds.models.garbage import is_garbage
from mlx_hyds.runtime.model import LoadedModel

SHORT_CHUNK = 128  # tokens; up to here a chunk is quick, and goes to the GPU whole
LONG_CHUNK = 1024  # from here a chunk takes seconds, and reports its progress layer by layer
SCORED_CHUNK = 128  # where every position needs its logits
# Tokens that another prompt shared and that still had to be run. From so many on, the place where
# the two part gets a resume point, so that a third prompt need not run them again.
MIN_BRANCH = 256
MIN_LIKELY_BRANCH = 64  # the same for a request's own `branches`, which many prompts will use
BRANCH_MARGIN = SLACK // 2  # prompts may part so many tokens before one of those


class Prefill:
    """Brings a one-row cache up to all of a generation's tokens but the last, which decoding runs.

    `chunk_size` is asked before each chunk. `shared` is where the prompt parts from a known one.
    """

    def __init__(
        self,
        model: LoadedModel,
        generation: Generation,
        cache: Cache,
        shared: int,
        chunk_size: Callable[["Prefill"], int],
        disk: DiskCache | None = None,
    ) -> None:
        self.model, self.generation, self.cache = model, generation, cache
        self.tokens = generation.tokens()
        self.start, self.end = cache.offset, generation.length - 1
        self.chunk = 0  # the size of the chunk under way
        self._shared, self._disk = shared, disk
        self._branches: set[int] = set()  # where it stops for a resume point, besides the end
        self._files: list[str] = []  # those on disk that it has read or written
        if disk is not None:
            generation.on_fault.append(partial(disk.forget, self._files))
        self._work = self._run(chunk_size)

    @property
    def left(self) -> int:
        return self.end - self.cache.offset

    def advance(self) -> bool:
        """Runs a layer of a long chunk, or all of a short one. Tells whether the prompt is done."""
        return next(self._work, True)

    @property
    def reached(self) -> int:
        """Where the chunk under way ends."""
        return self.cache.offset + self.chunk

    def branch_at(self, position: int) -> int:
        """Plans a resume point where another prompt parts from this one, if it is not too late.

        Returns how many tokens that prompt can reuse, once this one has come so far.
        """
        if position < self.reached and not self.cache.rewinds():
            return position
        self._plan_branch(position, MIN_BRANCH)
        return self._resumable(position)

    def _plan_branch(self, position: int, least_gain: int, margin: int = 0) -> None:
        gain = position - self._resumable(max(position - margin, 0))
        if self.reached <= position and gain >= least_gain:
            self._branches.add(position)

    def _resumable(self, position: int) -> int:
        """The latest place up to `position` to which the finished prompt can go back."""
        stops = (self.start, *self._branches, self.end)
        covered = (min(stop, position) for stop in stops if stop - SLACK <= position)
        return max([self.cache.restorable(position), *covered])

    def stop(self) -> None:
        """Abandons the chunk under way. The cache keeps those before it."""
        self._work.close()

    def _run(self, chunk_size: Callable[["Prefill"], int]) -> Generator[bool, None, None]:
        generation = self.generation
        scored: list[Logprobs] | None = [] if generation.needs_scores else None
        if self._disk is not None and scored is None and self.left >= MIN_TOKENS:
            yield from self._read_from_disk(self._disk)
        generation.report_progress(self.start)
        cache = self.cache
        self._plan_branches()
        if self.left > SLACK:
            cache.add_resume_point()
        chunks = 0
        while self.left:
            done = cache.offset
            stop = min((each for each in self._branches if done < each), default=self.end)
            self.chunk = min(chunk_size(self) if scored is None else SCORED_CHUNK, stop - done)
            ids = mx.array(self.tokens[None, done : done + self.chunk])
            with cache.advancing(ids.shape, ids) as step:
                if scored is not None:
                    following = mx.array(self.tokens[done + 1 : done + 1 + self.chunk])
                    top = generation.request.top_logprobs or 0
                    logits = self.model.forward(step)[0]
                    scored += score(logits, following, top).read()
                    if is_garbage(logits).any():
                        generation.fail(GarbageError())  # an exception would stop all ranks
                        return
                elif self.chunk <= SHORT_CHUNK or self.model.stage is not None:
                    self.model.forward(step)  # its logits are never computed
                else:
                    yield from self._layer_by_layer(step)
                (mx.async_eval if self.chunk <= SHORT_CHUNK else mx.eval)(cache.arrays())
            self.chunk, chunks = 0, chunks + 1
            if cache.offset in self._branches:
                cache.add_resume_point()
            if self._disk is not None:
                self._write_to_disk(self._disk)
            generation.report_progress(cache.offset)
            if self.left and chunks % self._chunks_in_a_row() == 0:
                yield False
        cache.add_resume_point()
        if scored is not None:
            generation.needs_scores = False
            generation.send(PromptLogprobs(scored))

    def _plan_branches(self) -> None:
        """Plans resume points where other prompts are likely to part, and where one did."""
        for position in self.generation.request.branches:
            near_end = self.end - SLACK <= position - BRANCH_MARGIN
            if near_end and self.start + MIN_LIKELY_BRANCH <= position:
                self._branches.add(self.end)  # which serves, and must last on disk
            else:
                self._plan_branch(position, MIN_LIKELY_BRANCH, BRANCH_MARGIN)
        self._plan_branch(self._shared, MIN_BRANCH)

    def _read_from_disk(self, disk: DiskCache) -> Iterator[bool]:
        """Starts from the disk's cache instead, if that has much more of the prompt."""
        found = disk.find(self.tokens[: self.end])
        self._shared = max(self._shared, found.shared)
        if found.reusable >= self.start + MIN_TOKENS:
            loaded = self.cache.empty_copy()
            yield from disk.load(found, loaded)
            if loaded.offset > self.start:
                self.cache, self.start = loaded, loaded.offset
                self._files += found.names

    def _write_to_disk(self, disk: DiskCache) -> None:
        """Stores whole blocks, and a tail too where the prompt ends or parts from another."""
        reached, tail = self.cache.offset, None
        if reached in self._branches:
            tail = TailKind.BRANCH
        elif reached == self.end and reached // MIN_TOKENS > self.start // MIN_TOKENS:
            tail = TailKind.END
        self._files += disk.store(self.tokens[:reached], self.cache, tail)

    def _layer_by_layer(self, step: Step) -> Iterator[bool]:
        """Runs a chunk, pausing after each layer. The next is queued, so the GPU stays busy."""
        running, layers = None, self.model.config.num_hidden_layers - 1  # the last is quick
        for done, output in enumerate(fill_cache(self.model, step)):
            mx.async_eval(output.branch)
            mx.eval(running)
            running = output.branch
            if self.chunk >= LONG_CHUNK:
                self.generation.report_progress(self.cache.offset + self.chunk * done // layers)
            yield False

    def _chunks_in_a_row(self) -> int:
        """The chunks between two pauses. A pipeline needs several to keep all its stages busy."""
        return 1 if self.model.stage is None else 2 * self.model.stage.group.size()
