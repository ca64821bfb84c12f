"""Whatever is done to a cache, the next logits are those of a cold run."""

import copy
import random
import threading

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import (
    KVCache,
    can_trim_prompt_cache,
    load_prompt_cache,
    save_prompt_cache,
    trim_prompt_cache,
)

from devtools.tiny import CONFIGS, random_tokens, relative_error, tiny_model, unevaluated_nodes
from mlx_hyds.cache import SNAPSHOT_INTERVAL
from mlx_hyds.cache.buffers import SLACK
from mlx_hyds.errors import InputError
from mlx_hyds.ops.runtime.dispatch import plain, recording
from mlx_hyds.plugin.cache import HydsCache

both_models = pytest.mark.parametrize("model_type", CONFIGS)
INTERVAL = 48  # between snapshots, so that short runs cross several


@pytest.fixture(autouse=True)
def no_drafts(monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")


class Batch:
    """A cache, and beside it the tokens that each of its rows should hold."""

    def __init__(self, model, rng, folder):
        self.model, self.rng, self.file = model, rng, str(folder / "cache.safetensors")
        self.cache, self.rows = HydsCache(INTERVAL), [[]]

    def feed(self, counts):
        new = [[self.rng.randrange(320) for _ in range(count)] for count in counts]
        width = max(counts)
        self.cache.prepare(lengths=counts, right_padding=[width - count for count in counts])
        padded = mx.array([row + [0] * (width - len(row)) for row in new])
        cut = self.rng.randrange(width)  # mlx-lm feeds one padded batch in several chunks
        chunks = [chunk for chunk in mx.split(padded, [cut], axis=1) if chunk.size]
        logits = mx.concatenate([self.model(chunk, [self.cache]) for chunk in chunks], axis=1)
        self.cache.finalize()
        for row, added, actual in zip(self.rows, new, logits, strict=True):
            row += added
            if added:
                with plain():
                    cold = self.model(mx.array([row]))[0, -len(added) :]
                assert relative_error(actual[: len(added)], cold) < 1e-4

    def prefill(self):
        counts = [self.rng.choice([0, 2, 5, 17, 40, 70]) for _ in self.rows]
        self.feed([max(counts[0], 3), *counts[1:]])

    def decode(self):
        self.feed([1] * len(self.rows))

    def trim(self):
        count = self.rng.choice([0, 1, 3, SLACK, SLACK + 1, self.rng.randrange(100)])
        assert self.cache.trim(count) == min(count, max(map(len, self.rows)))
        self.rows = [row[: max(len(row) - count, 0)] for row in self.rows]

    def copy(self):
        original, self.cache = self.cache, copy.deepcopy(self.cache)
        original.trim(7)
        mx.eval(self.model(random_tokens(9, batch=len(self.rows)), [original]))

    def save_and_load(self):
        save_prompt_cache(self.file, [self.cache])
        (self.cache,) = load_prompt_cache(self.file)

    def join(self):
        if len(self.rows) < 3:
            row = self.rng.randrange(len(self.rows))
            twin = self.rng.random() < 0.5
            other = self.cache.extract(row) if twin else HydsCache(INTERVAL)
            self.cache.extend(HydsCache.merge([other]))
            self.rows.append(list(self.rows[row]) if twin else [])

    def leave(self):
        keep = self.rng.sample(range(len(self.rows)), self.rng.randint(1, len(self.rows)))
        self.cache.filter(keep)
        self.rows = [self.rows[row] for row in keep]


def random_walk(model_type, seed, actions, folder):
    rng = random.Random(seed)
    batch = Batch(tiny_model(model_type, compress_rate_hca=16), rng, folder)
    moves = [batch.prefill, batch.decode, batch.trim, batch.copy, batch.save_and_load]
    moves += [batch.join, batch.leave, batch.prefill, batch.trim]
    for _ in range(actions // len(moves)):
        for move in rng.sample(moves, len(moves)):
            move()
            assert [batch.cache.tokens(n).tolist() for n in range(len(batch.rows))] == batch.rows
    batch.decode()


@both_models
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_any_sequence_gives_cold_logits(model_type, seed, tmp_path):
    random_walk(model_type, seed, 45, tmp_path)


@pytest.mark.slow
@both_models
def test_any_sequence_gives_cold_logits_on_the_kernels(model_type, tmp_path, metal):
    random_walk(model_type, 9, 18, tmp_path)
    assert metal.launches


@pytest.mark.slow
@both_models
def test_every_trim_is_exact(model_type):
    model, tokens = tiny_model(model_type, compress_rate_hca=16), random_tokens(110)
    cold, full = model(tokens), HydsCache(INTERVAL)
    mx.eval(model(tokens, [full]))
    for keep in range(110):
        cache = copy.deepcopy(full)
        cache.trim(110 - keep)
        logits = model(tokens[:, keep : keep + 1], [cache])
        assert relative_error(logits, cold[:, keep : keep + 1]) < 1e-4, keep


def positions_computed(model, tokens, cache):
    with recording() as calls:
        model(tokens, cache)
    attended = sum(call.args[0].shape[1] for call in calls if call.op.__name__ == "attend")
    return attended // len(model.layers)


@pytest.mark.parametrize(
    ("model_type", "trimmed", "replayed"),
    [("deepseek_v4", SLACK, 0), ("deepseek_v4", 100, 200), ("hy_v4", 400, 0)],
)
def test_a_trim_replays_no_more_than_since_the_last_snapshot(model_type, trimmed, replayed):
    model = tiny_model(model_type, num_hidden_layers=2)
    assert model.make_cache()[0].store.snapshot_interval == SNAPSHOT_INTERVAL
    cache = [HydsCache(256)]
    model(random_tokens(256 + 300), cache)
    trim_prompt_cache(cache, trimmed)
    assert positions_computed(model, random_tokens(1), cache) == replayed + 1


@both_models
@pytest.mark.parametrize("length", range(10))
def test_short_caches_are_saved_and_loaded(model_type, length, tmp_path):
    model, tokens = tiny_model(model_type), random_tokens(12)
    cache, file = model.make_cache(), str(tmp_path / "cache.safetensors")
    if length:
        model(tokens[:, :length], cache)
    save_prompt_cache(file, cache)
    logits = model(tokens[:, length:], load_prompt_cache(file))
    assert relative_error(logits, model(tokens)[:, length:]) < 1e-4


@pytest.mark.slow
@both_models
def test_a_long_trim_gives_the_memory_back(model_type):
    model, tokens = tiny_model(model_type, num_hidden_layers=2), random_tokens(1100)
    long, short = [HydsCache(INTERVAL)], [HydsCache(INTERVAL)]
    mx.eval(model(tokens, long), model(tokens[:, :110], short))
    before = mx.get_active_memory() - long[0].nbytes
    trim_prompt_cache(long, 990)
    assert long[0].nbytes == short[0].nbytes
    assert mx.get_active_memory() - long[0].nbytes < before + 2**16
    trim_prompt_cache(long, 50)  # to a snapshot that has to have survived
    assert relative_error(model(tokens[:, 60:70], long), model(tokens[:, :70])[:, 60:]) < 1e-4


def test_trimmed_tokens_are_not_saved():
    model = tiny_model("hy_v4")
    cache = model.make_cache()
    model(random_tokens(30), cache)
    trim_prompt_cache(cache, 10)
    assert {array.shape[1] for array in cache[0].state[1:]} == {20}


def test_a_later_cache_format_is_refused():
    header = HydsCache().state[0].replace('"version": 2', '"version": 4')
    with pytest.raises(InputError, match="format 4"):
        HydsCache.from_state([header])


@both_models
def test_an_interrupted_call_leaves_the_cache_as_it_was(model_type, monkeypatch):
    model, tokens = tiny_model(model_type), random_tokens(150)
    cache = model.make_cache()
    model(tokens[:, :60], cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    for length in (80, 20):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(type(model.model), "collapse", interrupt)
            model(random_tokens(length, seed=1), cache)
    assert cache[0].rows[0].computed == 60
    assert relative_error(model(tokens[:, 60:], cache), model(tokens)[:, 60:]) < 1e-4


@both_models
def test_rows_that_join_in_mid_decode_generate_what_they_would_alone(model_type):
    model = tiny_model(model_type)
    prompts = [random_tokens(length, seed=length)[0].tolist() for length in (3, 41, 1, 140)]
    batch = BatchGenerator(model, max_tokens=8, prefill_step_size=32)
    uids, replies = batch.insert(prompts[:2]), {}
    while responses := batch.next_generated():
        for response in responses:
            replies.setdefault(response.uid, []).append(response.token)
        if len(uids) == 2 and len(replies[uids[0]]) == 3:
            uids += batch.insert(prompts[2:])
    batch.close()
    for uid, prompt in zip(uids, prompts, strict=True):
        alone = [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=8)]
        assert replies[uid] == alone


@both_models
def test_a_cache_continues_on_another_thread(model_type):
    model, tokens = tiny_model(model_type), random_tokens(80)
    cache, results = model.make_cache(), []
    mx.eval(model(tokens, cache))
    trim_prompt_cache(cache, 50)
    thread = threading.Thread(target=lambda: results.append(model(tokens[:, 30:], cache).tolist()))
    thread.start()
    thread.join()
    assert relative_error(mx.array(results[0]), model(tokens)[:, 30:]) < 1e-4


@pytest.mark.slow
@both_models
def test_nothing_accumulates_over_fifty_turns(model_type):
    """Only logits are evaluated, as in mlx-lm. Any write left lazy would hold a Metal buffer."""
    model = tiny_model(model_type, compress_rate_hca=16, index_topk=4096, num_hidden_layers=3)
    cache, counts = HydsCache(INTERVAL), []
    for turn in range(50):
        for length in (9, 1, 1):
            mx.eval(model(random_tokens(length, seed=turn), [cache]))
            assert unevaluated_nodes(cache.arrays()) == 0
        cache.trim(40 if turn % 10 == 9 else 2)
        counts.append(len(cache.arrays()))
    assert len(set(counts[10:])) == 1


@both_models
@pytest.mark.parametrize("on_kernels", [False, True])
def test_kv_bits_shrink_the_cache_and_keep_the_logits_close(
    model_type, on_kernels, request, tmp_path
):
    if on_kernels:
        request.getfixturevalue("metal")
    everything = {"index_topk": 4096, "num_experts_per_tok": 8}  # or a flipped choice decides
    model, tokens = tiny_model(model_type, **everything), random_tokens(60)
    cache, file = model.make_cache(), str(tmp_path / "cache.safetensors")
    model(tokens[:, :30], cache)
    before = cache[0].nbytes
    assert cache[0].to_quantized(group_size=32, bits=8).nbytes < 0.75 * before
    save_prompt_cache(file, cache)
    cache = load_prompt_cache(file)
    logits = mx.concatenate([model(tokens[:, 30:59], cache), model(tokens[:, 59:], cache)], axis=1)
    assert 1e-4 < relative_error(logits, model(tokens)[:, 30:]) < 2e-2


@pytest.mark.parametrize(("group_size", "bits"), [(64, 7), (48, 4), (128, 4)])
def test_kv_settings_that_cannot_apply_say_so(group_size, bits):
    model = tiny_model("hy_v4")
    cache = model.make_cache()
    model(random_tokens(3), cache)
    with pytest.raises(InputError, match="--kv-"):
        cache[0].to_quantized(group_size, bits)


@both_models
def test_embeddings_stand_in_for_tokens(model_type):
    model, tokens = tiny_model(model_type), random_tokens(20)
    cache, embeddings = model.make_cache(), model.model.embed(tokens)
    assert relative_error(model(tokens, cache, embeddings), model(tokens)) < 1e-4
    assert relative_error(model(tokens, None, 2 * embeddings), model(tokens)) > 1e-2
    assert can_trim_prompt_cache(cache) == (model_type == "hy_v4")


def test_hash_layers_ask_for_the_ids_of_embeddings():
    with pytest.raises(InputError, match="pass the ids"):
        tiny_model("deepseek_v4")(None, input_embeddings=mx.ones((1, 3, 64)))


@both_models
def test_bad_prompts_are_named(model_type):
    model = tiny_model(model_type, max_position_embeddings=40)
    cache = model.make_cache()
    model(random_tokens(30), cache)
    with pytest.raises(InputError, match=r"41 tokens do not fit .* 40"):
        model(random_tokens(11), cache)
    with pytest.raises(InputError, match="empty"):
        model(random_tokens(0), cache)
    for prompt in ([320], [5, -1, 5], [5, 6, 320]):
        with pytest.raises(InputError, match="outside the vocabulary of 320"):
            next(generate_step(mx.array(prompt), model))
    assert cache[0].offset == 30


def test_a_cache_from_another_model_is_refused():
    model = tiny_model("deepseek_v4")
    for other in (tiny_model("deepseek_v4", seed=1), tiny_model("hy_v4")):
        cache = other.make_cache()
        other(random_tokens(3), cache)
        with pytest.raises(InputError, match="another model"):
            model(random_tokens(1), cache)
    with pytest.raises(InputError, match="another model"):
        model(random_tokens(1), [KVCache()])
