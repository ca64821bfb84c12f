"""What coding agents rely on, through a real server: `python -m benchmarks.agents`.

`restart` times a 5,000-token prompt from cold, and again after kill -9. `schemas` samples replies
to random schemas at temperature 1, from 32 clients at once, and validates each that finishes.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from jsonschema import Draft202012Validator
from tokenizers import Tokenizer

from benchmarks.serving.servers import OURS, started
from devtools.random_schemas import DEFS, random_schema
from mlx_hyds.tools.demo import SAMPLES, TITLES

PROMPT_TOKENS, MIN_GAIN = 5000, 10
SCHEMAS = 500


def ask(server, path, body):
    with server.post(path, body) as connection:
        return json.load(connection.getresponse())


def restart(folder):
    sentences = "My name is Ada. What is 3 plus 4? It is 7. " * PROMPT_TOKENS
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(sentences[:60_000])
    body = {"prompt": text.ids[:PROMPT_TOKENS], "temperature": 0, "max_tokens": 8}
    runs = []
    for _ in range(2):
        with started(("mlx_hyds", "serve"), folder) as server:  # leaving this block is a kill -9
            began = time.perf_counter()
            reply = ask(server, "/v1/completions", body)
            runs.append((time.perf_counter() - began, reply["choices"][0]["text"], reply["usage"]))
            time.sleep(1)  # a user's pause, in which the writes end
    (cold, first, _), (warm, second, usage) = runs
    print(
        f"{folder.name}: {cold:.2f} s cold, {warm:.2f} s after kill -9 ({cold / warm:.0f}x), "
        f"{usage['prompt_tokens_details']['cached_tokens']:,} cached, same reply: {first == second}"
    )
    return first == second and cold / warm >= MIN_GAIN


def schemas(folder):
    """The samples have never seen JSON, so a bias toward closing things lets them finish."""
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    bias = {number: 4 for token, number in vocabulary.items() if token in ('"', "]", "}", ",")}

    def valid(seed):
        schema = random_schema(random.Random(seed)) | {"$defs": DEFS}
        body = {
            "messages": [{"role": "user", "content": "What is 3 plus 4?"}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            },
            "reasoning_effort": "low" if seed % 2 else "none",
            "temperature": 1,
            "seed": seed,
            "logit_bias": bias,
        }
        (choice,) = ask(server, "/v1/chat/completions", body)["choices"]
        if choice["finish_reason"] == "length":
            return None
        return Draft202012Validator(schema).is_valid(json.loads(choice["message"]["content"]))

    with started(OURS, folder) as server, ThreadPoolExecutor(32) as clients:
        finished = [each for each in clients.map(valid, range(SCHEMAS)) if each is not None]
    print(f"{folder.name}: {len(finished)} of {SCHEMAS} finished, and {sum(finished)} validate")
    return finished and all(finished)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["restart", "schemas"])
    parser.add_argument("--model", choices=TITLES, help="default: both")
    args = parser.parse_args()
    measure = {"restart": restart, "schemas": schemas}[args.part]
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home):
        passed = [measure(SAMPLES / name) for name in TITLES if args.model in (None, name)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
