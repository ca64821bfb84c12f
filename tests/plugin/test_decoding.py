"""Stock mlx-lm's loops, with the stand-ins that they get for our models."""

from functools import partial
from itertools import islice

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator, GenerationBatch, generate_step
from mlx_lm.models import llama
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from devtools.drafting import drafting_model
from devtools.graphcount.waits import READS
from devtools.tiny import random_tokens
from mlx_hyds.draft.speculator import Speculator
from mlx_hyds.plugin.decoding import keyed_sampler
from mlx_hyds.runtime.command_buffers import LIMITS

PROMPT = random_tokens(9, seed=3)[0]
HOT = 50.0  # the noise decides, so a drafter with random weights is often right


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(Speculator, "drafts_ahead", lambda _: True)  # as on a GPU
    return drafting_model("hy_v4", "mtp")


def alone(model, sampler, count=16, seed=5, loop=generate_step, prompt=PROMPT, **options):
    mx.random.seed(seed)
    return [token for token, _ in loop(prompt, model, max_tokens=count, sampler=sampler, **options)]


def batched(model, sampler, count=16, seed=5, rows=1, **options):
    mx.random.seed(seed)
    batch, tokens = BatchGenerator(model, sampler=sampler, **options), []
    batch.insert([PROMPT.tolist()] * rows, [count] * rows)
    while responses := batch.next_generated():
        tokens += [response.token for response in responses]
    batch.close()
    return tokens


every_loop = pytest.mark.parametrize("generate", [alone, batched])


@pytest.mark.parametrize(
    "settings",
    [
        {"temp": 1.0},
        {"temp": 0.6, "top_p": 0.8},
        {"temp": 1.5, "top_k": 3},
        {"temp": 1.0, "min_p": 0.9, "min_tokens_to_keep": 2},
        {"temp": 1.0, "xtc_probability": 0.4, "xtc_threshold": 0.12, "xtc_special_tokens": [1]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_pairs_of_tokens_have_the_distribution_of_mlx_lms_sampler(settings):
    """Pairs, since noise or a coin that is used twice leaves each token's own distribution."""
    logprobs, draws = mx.log(mx.array([[0.35, 0.25, 0.2, 0.15, 0.05]])), 2000
    stock = make_sampler(**settings)
    counts = []
    for seed, sampler in enumerate((stock, keyed_sampler(stock, predictable=True))):
        mx.random.seed(seed)
        tokens = np.array([sampler(logprobs).item() for _ in range(draws)])
        counts.append(np.bincount(tokens[::2] * 5 + tokens[1::2], minlength=25))
    theirs, ours = counts
    assert set(np.flatnonzero(ours) % 5) == set(np.flatnonzero(theirs) % 5)
    chi_square = ((ours - theirs) ** 2 / np.maximum(ours + theirs, 1)).sum()
    cells = np.count_nonzero(ours + theirs) - 1
    assert chi_square < cells + 4 * (2 * cells) ** 0.5


@pytest.mark.slow
@every_loop
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"top_p": 0.95, "top_k": 40}, {}),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.01}, {}),
        ({}, {"logits_processors": make_logits_processors({3: 150.0}, presence_penalty=99.0)}),
    ],
    ids=["filters", "xtc", "processors"],
)
def test_a_seed_gives_one_text_with_and_without_drafts(model, generate, settings, options):
    sampler = make_sampler(HOT, **settings)
    text = generate(model, sampler, **options)
    assert model.drafting.stats.accepted
    model.draft_depth = 0
    assert generate(model, sampler, **options) == text
    assert generate(model, sampler, 4, 6, **options) != text[:4]


@every_loop
@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_the_drafter_has_the_samplers_noise(generate, kind, monkeypatch):
    monkeypatch.setattr(Speculator, "drafts_ahead", lambda _: True)
    monkeypatch.setattr("mlx_hyds.draft.proposer.MARKOV_CANDIDATES", None)
    model, unprepared, run = drafting_model("deepseek_v4", kind), [], Speculator.run_drafter
    monkeypatch.setattr(Speculator, "run_drafter", lambda *x: unprepared.append(1) or run(*x))
    generate(model, make_sampler(1e6), 20)
    assert model.drafting.stats.acceptance == 1 and model.drafting.stats.rounds > 2
    assert (len(unprepared) == 1) == (generate is alone)  # which drafts ahead


def test_drafts_made_ahead_are_those_made_afterwards(model, monkeypatch):
    verified, verify = [], Speculator.verify
    monkeypatch.setattr(Speculator, "verify", lambda *x: verified.append(x[-1].ids) or verify(*x))
    alone(model, make_sampler(2.0), 24)
    assert 0 < model.drafting.stats.acceptance < 1
    ahead = mx.concatenate(verified).tolist()
    verified.clear()
    monkeypatch.setattr(Speculator, "drafts_ahead", lambda _: False)
    alone(drafting_model("hy_v4", "mtp"), make_sampler(2.0), 24)
    assert mx.concatenate(verified).tolist() == ahead


def test_nothing_that_is_read_is_queued_behind_the_drafts_made_ahead(model, monkeypatch):
    steps = generate_step(PROMPT, model, sampler=make_sampler(HOT))
    submitted, before_drafts, submit, draft = [], set(), mx.async_eval, Speculator.draft_ahead

    def async_eval(*trees):
        submitted.extend(leaf for _, leaf in tree_flatten(trees))
        submit(*trees)

    def draft_ahead(*arguments):
        before_drafts.update(map(id, submitted))
        return draft(*arguments)

    monkeypatch.setattr(mx, "async_eval", async_eval)
    monkeypatch.setattr(Speculator, "draft_ahead", draft_ahead)
    list(islice(steps, 3))
    early = []
    for owner, name in READS:
        read = getattr(owner, name)

        def noted(value, *more, read=read, **named):
            if isinstance(value, mx.array):
                early.append(id(value) in before_drafts)
            return read(value, *more, **named)

        monkeypatch.setattr(owner, name, noted)
    list(islice(steps, 10))
    assert len(early) > 10 and all(early) and model.drafting.stats.accepted


@every_loop
def test_a_processor_sees_each_token_once(model, generate):
    lengths = []
    processors = [lambda tokens, logits: lengths.append(len(tokens)) or logits]
    generate(model, make_sampler(HOT), logits_processors=processors)
    assert np.diff(lengths).tolist() == [1] * 16 and model.drafting.stats.accepted


def test_a_reply_takes_nothing_from_the_last_ones_round(model):
    texts = []
    for depth in (3, 0):
        model.draft_depth, cache = depth, model.make_cache()
        whole = alone(model, make_sampler(1e6), 4)
        assert alone(model, make_sampler(1e6), 2, prompt_cache=cache) == whole[:2]
        waiting = mx.array(whole[2:3])  # the round's next draft
        texts.append(alone(model, make_sampler(1e6), 5, 6, prompt=waiting, prompt_cache=cache))
    assert texts[0] == texts[1]


def test_an_unknown_sampler_or_call_is_left_alone(model):
    stock, unhooked = make_sampler(1.0), generate_step.__wrapped__
    expected = alone(model, stock, 6, loop=unhooked)
    assert alone(model, partial(stock), 6) == expected != alone(model, stock, 6)

    class Shifted(type(model)):
        def __call__(self, inputs, cache):
            return mx.roll(super().__call__(inputs, cache), 1, axis=-1)

    other = Shifted(model.config)
    assert alone(other, None, 6) == alone(other, None, 6, loop=unhooked)


@pytest.mark.slow
def test_another_model_with_the_same_sampler_is_untouched(model, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": model.config.vocab_size}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2}
    other = llama.Model(llama.ModelArgs("llama", rms_norm_eps=1e-5, **sizes, **counts))
    sampler = make_sampler(1.0, top_p=0.9)
    running = generate_step(PROMPT, model, sampler=sampler)
    for _ in range(4):
        next(running)
    hooked = alone(other, sampler), batched(other, sampler)
    monkeypatch.setattr(GenerationBatch, "_step", GenerationBatch._step.__wrapped__)
    unhooked = alone(other, sampler, loop=generate_step.__wrapped__), batched(other, sampler)
    assert hooked == unhooked


@pytest.mark.parametrize("generate", [alone, batched, partial(batched, rows=2)])
@pytest.mark.parametrize("depth", [0, 3])
def test_decoding_has_large_command_buffers_and_nothing_else(model, generate, depth, monkeypatch):
    def lifted():
        return {name: mx.config.get(name, 50) for name in LIMITS} == LIMITS

    passes, processors, forward = [], [], model.forward
    monkeypatch.setattr(
        model, "forward", lambda *x, **named: passes.append(lifted()) or forward(*x, **named)
    )
    model.draft_depth = depth
    generate(model, None, 6, logits_processors=[lambda _, x: processors.append(lifted()) or x])
    assert not passes[0] and all(passes[3:]) and len(passes) > 3
    assert not any(processors)
