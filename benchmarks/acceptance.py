"""How often a first draft is accepted at temperature 1, on a pair of small trained models.

    python -m benchmarks.acceptance

SmolLM2-360M writes replies with our sampler. At each of their positions SmolLM2-135M drafts through
our `Chooser`, under several seeds. No method can pass the bound, which rejection sampling reaches.
"""

import mlx.core as mx
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.engine.sampling import Sampler, Slot, sample, shared_noise
from mlx_hyds.models.drafter import Chooser

TARGET, DRAFTER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "How should I prepare for a job interview?",
    "Explain how vaccines work.",
    "Plan three days in Lisbon.",
    "What caused the First World War?",
    "Compare trains and planes for a journey of 600 km.",
)
LENGTH, SEEDS = 64, 8


def sampler(seed):
    return Sampler(Sampling(temp=1.0), Penalties(), seed, [])


@torch.no_grad()
def both_logits():
    """[positions, vocabulary] of each model, on the target's replies up to their ends."""
    tokenizer = AutoTokenizer.from_pretrained(TARGET, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    prompts = tokenizer.apply_chat_template(chats, return_dict=True, **options)
    ids, mask = prompts["input_ids"], prompts["attention_mask"]
    target, drafter = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (TARGET, DRAFTER)
    )
    new, cache, logits = ids, None, []
    for position in range(LENGTH):
        output = target(new, attention_mask=mask, past_key_values=cache, logits_to_keep=1)
        logits.append(output.logits[:, -1].numpy())
        slots = [Slot(sampler(SEEDS + row), position, None) for row in range(len(ids))]
        new = torch.tensor(sample(mx.array(logits[-1]), slots).tolist())[:, None]
        ids, cache = torch.cat([ids, new], 1), output.past_key_values
        mask = torch.cat([mask, torch.ones_like(new)], 1)
    guesses = drafter(ids[:, :-1], attention_mask=mask[:, :-1], logits_to_keep=LENGTH).logits
    running = (ids[:, -LENGTH:] == tokenizer.eos_token_id).cumsum(1).numpy() == 0
    return mx.array(np.stack(logits, 1)[running]), mx.array(guesses.numpy()[running])


def main():
    target, guesses = both_logits()
    positions, rates = range(len(target)), {"shared noise": [], "argmax": []}
    for one in map(sampler, range(SEEDS)):
        tokens = sample(target, [Slot(one, position, None) for position in positions])
        noise = shared_noise([one], [0], len(positions)).values(target.shape[1])
        for found, added in zip(rates.values(), (noise, None), strict=True):
            chooser = Chooser(lambda logits: logits, added)
            found.append((chooser.pick(chooser.scores(guesses[None], 0)) == tokens).mean().item())
    bound = mx.minimum(mx.softmax(target, -1), mx.softmax(guesses, -1)).sum(-1).mean().item()
    print(f"{len(target)} positions, {SEEDS} seeds; bound {bound:.3f}")
    for name, found in rates.items():
        print(f"{name}: {np.mean(found):.3f} +/- {np.std(found, ddof=1) / SEEDS**0.5:.3f}")


if __name__ == "__main__":
    main()
