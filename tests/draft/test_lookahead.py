"""Drafts change nothing that can be seen from outside, whatever is accepted."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from devtools.drafting import DRAFTERS, drafting_model, prefilled, script
from devtools.tiny import CONFIGS, random_tokens, relative_error, tiny_model
from mlx_hyds.errors import InputError
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.plugin.cache import HydsCache

TEXT = random_tokens(64, seed=3)[0].tolist()
TRUNKS = [("deepseek_v4", "mtp"), ("hy_v4", "mtp")]
every_trunk = pytest.mark.parametrize(("model_type", "kind"), TRUNKS)


def generate(model, prompt, count, temperature=0.0, **options):
    """The prompt and the new tokens, and the log-probabilities that those were drawn from."""
    mx.random.seed(11)
    sampler = make_sampler(temp=temperature)
    steps = generate_step(mx.array(prompt), model, max_tokens=count, sampler=sampler, **options)
    tokens, logprobs = zip(*steps, strict=True)
    return prompt + list(tokens), mx.stack(logprobs)


def feed(model, cache, tokens):
    return mx.concatenate([model(mx.array([[token]]), cache) for token in tokens], axis=1)


def force_every_count(monkeypatch, model, deepest, first, end, tolerance):
    """Starts a round at each position from `first` + 1 to `end`, with each count of accepts."""
    model.draft_depth = deepest
    with plain():
        start = prefilled(model, TEXT[:first])

    def run():
        options = {"prompt_cache": copy.deepcopy(start), "temperature": 1.0}
        tokens, logprobs = generate(model, TEXT[first : first + 1], end - first, **options)
        return TEXT[:first] + tokens, logprobs

    model.draft_depth = 0
    text, expected = run()
    model.draft_depth = deepest
    forced = set()
    for count in range(deepest + 1):
        for shift in range(count + 1):
            counts = {first + 1: (shift - 1) % (count + 1)}
            rounds = script(monkeypatch, model, text, lambda p, c=count, s=counts: s.get(p, c))
            tokens, logprobs = run()
            assert tokens == text
            assert relative_error(logprobs, expected) <= tolerance
            forced.update(rounds)
    assert forced == {(p, n) for p in range(first + 1, end + 1) for n in range(deepest + 1)}


@pytest.mark.slow
@every_trunk
def test_every_accept_count_at_every_position(model_type, kind, monkeypatch):
    """The window fills at 8, groups close every 4 and 8, snapshots are at 16 and 32, the top-k
    start to drop at 13 and 28, and the rings wrap at 39."""
    end = 41 if model_type == "deepseek_v4" else 16
    force_every_count(monkeypatch, drafting_model(model_type, kind), 3, 2, end, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "first"), [("deepseek_v4", 26), ("hy_v4", 8)])
def test_kernels_verify_to_the_last_bit(model_type, first, monkeypatch, metal):
    force_every_count(monkeypatch, drafting_model(model_type, "mtp"), 2, first, first + 7, 0)
    assert metal.launches


@pytest.mark.parametrize(("model_type", "kind"), DRAFTERS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.8, "logits_processors": make_logits_processors(repetition_penalty=1.5)},
        {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 30},
    ],
    ids=["greedy", "sampled", "kv-bits"],
)
def test_deep_rounds_leave_the_text_alone(model_type, kind, options, monkeypatch):
    model, counts = drafting_model(model_type, kind), random.Random(1)
    model.draft_depth = 0
    text, expected = generate(model, TEXT[:22], 24, **options)
    model.draft_depth = 7
    script(monkeypatch, model, text, lambda _: counts.randrange(8))
    tokens, logprobs = generate(model, TEXT[:22], 24, **options)
    assert tokens == text
    assert relative_error(logprobs, expected) < (1e-3 if "kv_bits" in options else 1e-5)
    assert model.drafting.stats.tokens_per_pass > 2


def saved(cache, path):
    save_prompt_cache(str(path), cache)
    return load_prompt_cache(str(path))


def trimmed(cache, count):
    assert cache[0].trim(count) == count
    return cache


def left_by_another(cache):
    cache[0].extend(HydsCache.merge([cache[0]]))
    cache[0].filter([1])
    return cache


CHANGES = {
    "copied": lambda cache, path: copy.deepcopy(cache),
    "saved": saved,
    "extracted": lambda cache, path: [cache[0].extract(0)],
    "joined": lambda cache, path: left_by_another(cache),
    "trimmed": lambda cache, path: trimmed(cache, 1),
    "rewound": lambda cache, path: trimmed(cache, 29),
}


@every_trunk
@pytest.mark.parametrize("change", CHANGES)
def test_the_cache_never_shows_the_lookahead(model_type, kind, change, monkeypatch, tmp_path):
    model = drafting_model(model_type, kind)
    model.draft_depth = 7
    script(monkeypatch, model, TEXT, lambda _: 7)
    cache = prefilled(model, TEXT[:44])
    feed(model, cache, TEXT[44:47])  # the round has run to 53, past the snapshot at 48
    assert cache[0].offset == 47
    assert cache[0].tokens().tolist() == TEXT[:47]
    cache = CHANGES[change](cache, tmp_path / "cache.safetensors")
    kept = cache[0].offset
    more = [TEXT[47], 5, 6]  # the first is the very draft that was waiting
    expected = model(mx.array([TEXT[:kept] + more]))[:, kept:]
    assert relative_error(feed(model, cache, more), expected) < 2e-5


@every_trunk
def test_a_round_may_be_followed_by_a_prompt_or_on_another_thread(model_type, kind, monkeypatch):
    model = drafting_model(model_type, kind)
    model.draft_depth = 5
    script(monkeypatch, model, TEXT, lambda _: 5)
    cache, text = prefilled(model, TEXT[:10]), [*TEXT[:13], 1, 2, TEXT[13]]
    expected = model(mx.array([text]))
    mx.eval(expected, feed(model, cache, text[10:12]))
    with ThreadPoolExecutor(1) as other:
        error = other.submit(
            lambda: relative_error(feed(model, cache, text[12:13]), expected[:, 12:13])
        )
        assert error.result() < 2e-5
    assert relative_error(model(mx.array([text[13:15]]), cache), expected[:, 13:15]) < 2e-5
    assert relative_error(feed(model, cache, text[15:]), expected[:, 15:]) < 2e-5


@every_trunk
def test_an_interrupted_round_loses_nothing(model_type, kind, monkeypatch):
    def interrupt(block, streams):
        if block == 2:
            raise KeyboardInterrupt

    model = drafting_model(model_type, kind)
    model.draft_depth = 4
    cache = prefilled(model, TEXT[:30])
    feed(model, cache, TEXT[30:32])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mlx_hyds.draft.speculator._submit", interrupt)
        feed(model, cache, [9])
    expected = model(mx.array([TEXT[:35]]))[:, 32:]
    assert relative_error(feed(model, cache, TEXT[32:35]), expected) < 2e-5


@every_trunk
def test_requests_join_and_leave_in_mid_round(model_type, kind, monkeypatch):
    model = drafting_model(model_type, kind)
    model.draft_depth = 0
    long, short = generate(model, TEXT[:9], 30)[0], generate(model, TEXT[20:25], 3)[0]
    model.draft_depth = 5
    rounds = script(monkeypatch, model, long, lambda _: 5)
    batch, replies = BatchGenerator(model), {}
    (first,) = batch.insert([TEXT[:9]], [30])
    for step in range(40):
        if step == 4:
            (finishing,) = batch.insert([TEXT[20:25]], [3])
        elif step == 15:
            (cancelled,) = batch.insert([TEXT[30:40]], [20])
        elif step == 19:
            batch.remove([cancelled])
        for response in batch.next()[1]:
            replies.setdefault(response.uid, []).append(response.token)
            if response.uid == first and response.finish_reason:
                assert response.prompt_cache[0].tokens().tolist() == long
    batch.close()
    assert (replies[first], replies[finishing]) == (long[9:], short[5:])
    assert rounds[-1][0] > 30  # alone again, it drafts again


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_context_serves_a_checkpoint_without_a_drafter(model_type):
    model, text = tiny_model(model_type), TEXT[:20] + TEXT[:18]
    model.draft_depth = 4
    logits = feed(model, prefilled(model, text[:21]), text[21:])
    assert relative_error(logits, model(mx.array([text]))[:, 21:]) < 2e-5
    assert model.drafting.stats.accepted == model.drafting.stats.drafted == 8


def test_drafts_stay_within_the_context(monkeypatch):
    model = tiny_model("hy_v4", drafter="mtp", max_position_embeddings=16)
    model.draft_depth = 7
    script(monkeypatch, model, TEXT, lambda _: 1)
    cache, forward, last = prefilled(model, TEXT[:10]), model.forward, []
    model.forward = lambda step, *args, **kwargs: (
        last.append(step.on_host.max()) or forward(step, *args, **kwargs)
    )
    feed(model, cache, TEXT[10:16])
    assert last == [10, 15, 15, 15]
    with pytest.raises(InputError, match="context"):
        feed(model, cache, [1])


@every_trunk
def test_embeddings_and_a_draft_model_still_work(model_type, kind, monkeypatch):
    model = drafting_model(model_type, kind)
    model.draft_depth = 0
    text, _ = generate(model, TEXT[:6], 10)
    model.draft_depth = 3
    script(monkeypatch, model, text, lambda position: position % 4)
    embeddings = model.model.embed(mx.array(TEXT[:6]))
    assert generate(model, TEXT[:6], 10, input_embeddings=embeddings)[0] == text
    assert model.drafting.take_stats().accepted
    steps = speculative_generate_step(
        mx.array(TEXT[:6]), model, model, num_draft_tokens=4, max_tokens=10
    )
    assert [token for token, *_ in steps] == text[6:]


@pytest.mark.parametrize("value", ["8", "-1", "deep"])
def test_a_bad_depth_is_refused_at_load(value, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", value)
    with pytest.raises(InputError, match="MLX_HYDS_DRAFT must be auto or 0 to 7"):
        tiny_model("hy_v4")
