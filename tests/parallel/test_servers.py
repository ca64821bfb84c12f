"""Servers on two ranks, and with streamed experts, answer as a whole model in memory would."""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest

from devtools.ranks import free_ports, start_ranks
from devtools.stand_ins import write_babbler
from mlx_hyds.settings import GIB
from tests.server.serving import client_for

STOCK, OURS = ("mlx_lm", "server"), ("mlx_hyds", "serve")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:deprecated"),  # OpenAI's text completions
]
PROMPTS = ["one", "two and three", "four, " * 9, "five is the last of these"]


@contextmanager
def started(command, folder, flags, scratch, environments):
    (port,) = free_ports(1)
    words = ["-m", *command, "--model", folder, "--port", port, *flags]
    processes = start_ranks(len(environments), words, scratch, environments)
    try:
        while True:
            assert all(process.poll() is None for process in processes)
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield processes, client_for(f"http://127.0.0.1:{port}/v1").with_options(timeout=300)
    finally:
        for process in processes:
            process.kill()
            print(*process.communicate())


class Asker:
    def __init__(self, client, folder, command):
        self.client, self.scores_with_bias = client, command == STOCK
        self.model, self.tokenizer = mlx_lm.load(str(folder))

    def ask(self, prompt, **options):
        never_ends = dict.fromkeys(map(str, self.tokenizer.eos_token_ids), -100)
        options = {"max_tokens": 10, "temperature": 1, "logit_bias": never_ends} | options
        return self.client.completions.create(model="default_model", prompt=prompt, **options)

    def leave_early(self, **options):
        with closing(self.ask("six", stream=True, max_tokens=2000, **options)) as chunks:
            next(iter(chunks))

    def check(self, *prompts, **options):
        """Asks all at once. Ranks that sampled differently would go on to give other odds."""
        with ThreadPoolExecutor(len(prompts)) as threads:
            replies = threads.map(lambda text: self.ask(text, logprobs=True, **options), prompts)
        for prompt, reply in zip(prompts, replies, strict=True):
            drawn = reply.choices[0].logprobs.content
            tokens = mx.array(self.tokenizer.encode(prompt) + [each["id"] for each in drawn])
            logits = self.model(tokens[None, :-1])[0, -10:]
            logits[:, list(self.tokenizer.eos_token_ids)] -= 100 * self.scores_with_bias
            expected = -nn.losses.cross_entropy(logits, tokens[-10:])
            assert [each["logprob"] for each in drawn] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("command", "name", "flags"),
    [
        (STOCK, "deepseek", []),
        (STOCK, "hy4", ["--pipeline"]),
        (OURS, "hy4", []),
        (OURS, "deepseek", ["--pipeline"]),
    ],
)
def test_two_ranks_serve(command, name, flags, folders, tmp_path):
    ranks = [{"MLX_HYDS_DRAFT": "2"} if command == OURS else {}] * 2  # which gives joint rounds
    with started(command, folders / name, flags, tmp_path, ranks) as ((first, second), client):
        asker = Asker(client, folders / name, command)
        asker.check(*PROMPTS)
        asker.leave_early()
        asker.check("four, five", "four, " * 9 + "more")  # from trimmed caches
        asker.check("seven", seed=7)
        if command == OURS:  # mlx-lm's ranks part ways here, and outlive one another
            asker.leave_early(seed=7)
            asker.check("six and eight")
            second.kill()
            assert first.wait(300) == 1
            assert re.search("^mlx_hyds: .*peer was lost", first.stderr.read(), re.MULTILINE)


def with_many_experts(scratch):
    """A toy's caches get a sixteenth of its size, and DeepSeek's rings need 0.5 MB."""
    return write_babbler(
        scratch / "model", "deepseek_v4", moe_intermediate_size=256, n_routed_experts=16
    )


@pytest.mark.parametrize("command", [STOCK, OURS], ids=["stock", "ours"])
def test_streamed_experts_serve(command, folders, tmp_path):
    folder = folders / "hy4" if command == STOCK else with_many_experts(tmp_path)
    size = sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
    settings = {"MLX_HYDS_MEMORY_GB": str(0.9 * size / GIB)}
    with started(command, folder, [], tmp_path, [settings]) as ((process,), client):
        asker = Asker(client, folder, command)
        asker.check(*PROMPTS)
        asker.leave_early()
        asker.check("four, five")
        process.kill()
        assert "experts stream from the SSD" in process.stderr.read()
