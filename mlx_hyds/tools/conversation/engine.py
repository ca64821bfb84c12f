"""A loaded model with one cache, which follows whatever prompt it is given."""

import hashlib
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import stream_generate
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import load, sharded_load

from mlx_hyds.draft import Stats
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import InputError
from mlx_hyds.parallel import ranks
from mlx_hyds.plugin.folder import find_model
from mlx_hyds.plugin.register import register
from mlx_hyds.plugin.room import Room, unweighed

Progress = Callable[[int, int], None]


@dataclass
class Statistics:
    prompt_tokens: int = 0
    reused_tokens: int = 0  # of the prompt's, those that the cache already held
    reply_tokens: int = 0
    prefill_speed: float = 0.0  # tokens a second
    decode_speed: float = 0.0
    finish_reason: str = "interrupted"  # or `stop`, or `length`
    drafts: Stats = field(default_factory=Stats)


class _Stopped(Exception):
    pass


class Engine:
    def __init__(
        self,
        path_or_repo: str | Path,
        *,
        adapter_path: str | None = None,
        kv_bits: int | None = None,
        pipeline: bool = False,
        prefill_step_size: int = 2048,
    ) -> None:
        register()
        self.folder, config = find_model(path_or_repo)
        self.model, self.tokenizer = _load(self.folder, adapter_path, pipeline)
        self.room = Room.measure(config, quantized_cache=kv_bits is not None)
        self.fingerprint = _fingerprint([self.folder, adapter_path], kv_bits)
        self._options = {
            "kv_bits": kv_bits,
            "quantized_kv_start": 0,
            "prefill_step_size": prefill_step_size,
        }
        self.stopping = False
        self.forget()

    def forget(self) -> None:
        self.cache: list[Any] = make_prompt_cache(self.model)
        self.tokens: list[int] = []  # those in the cache

    def check(self, prompt: list[int], sampling: Sampling) -> None:
        self.room.for_reply(len(prompt))
        if sampling.top_k >= self.room.config.vocab_size:
            raise InputError("top_k must be less than the size of the vocabulary")

    def generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        max_tokens: int | None,
        statistics: Statistics,
        on_progress: Progress | None = None,
    ) -> Generator[str, None, None]:
        """Yields text and fills in `statistics`. Setting `stopping` ends it cleanly."""

        def between_chunks(done: int, total: int) -> None:
            if on_progress:
                on_progress(done, total)
            if done < total and self._agreed_to_stop():
                raise _Stopped

        max_tokens = self.room.for_reply(len(prompt), max_tokens)
        self.stopping = False
        reused = self.rewind_to(prompt[:-1])  # the last token is needed for its logits
        statistics.prompt_tokens, statistics.reused_tokens = len(prompt), reused
        self.tokens = list(prompt)
        self.model.drafting.take_stats()
        statistics.drafts = self.model.drafting.stats  # the engine fills them in from here on
        responses = stream_generate(
            unweighed(self.model),
            self.tokenizer,
            prompt[reused:],
            max_tokens,
            sampler=make_sampler(**asdict(sampling)),
            prompt_cache=self.cache,
            prompt_progress_callback=between_chunks,
            **self._options,
        )
        try:
            with closing(responses):
                for response in responses:
                    self.tokens.append(response.token)
                    _record(response, statistics)
                    yield response.text
                    if ranks.may_poll(len(self.tokens)) and self._agreed_to_stop():
                        break
        except (_Stopped, GeneratorExit):
            pass
        except BaseException:
            self.forget()  # a step that was cut short leaves some layers ahead of others
            raise
        del self.tokens[self.cache[0].offset :]

    def _agreed_to_stop(self) -> bool:
        return ranks.any_rank(self.stopping)

    def rewind_to(self, wanted: list[int]) -> int:
        """Keeps what the cache shares with the start of `wanted`, and returns its length."""
        pairs = enumerate(zip(self.tokens, wanted, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(wanted)))
        if surplus := self.cache[0].offset - shared:
            trim_prompt_cache(self.cache, surplus)
        del self.tokens[shared:]
        return shared


def _record(response: Any, statistics: Statistics) -> None:
    statistics.reply_tokens = response.generation_tokens
    statistics.prefill_speed = response.prompt_tps
    statistics.decode_speed = response.generation_tps
    statistics.finish_reason = response.finish_reason or statistics.finish_reason


def _load(folder: Path, adapter_path: str | None, pipeline: bool) -> tuple[Any, Any]:
    if not ranks.is_distributed():
        return load(str(folder), adapter_path=adapter_path)
    if adapter_path:
        raise InputError("adapters cannot be split over ranks: merge them with mlx_lm.fuse")
    group = mx.distributed.init()
    groups = (group, None) if pipeline else (None, group)
    return sharded_load(str(folder), *groups, tokenizer_config={"trust_remote_code": False})


def _fingerprint(folders: list[Path | str | None], kv_bits: int | None) -> str:
    """Tells these weights from others of the same shape, without reading them."""
    patterns = ("*config.json", "model*.safetensors", "adapters.safetensors")
    files = [f for folder in folders if folder for p in patterns for f in Path(folder).glob(p)]
    facts = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return hashlib.sha256(repr((facts, kv_bits)).encode()).hexdigest()
