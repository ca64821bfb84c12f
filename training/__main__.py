"""`python -m training MODEL_TYPE` trains a sample and writes it in the released layout."""

import argparse
from pathlib import Path
from random import Random

import mlx.core as mx
from mlx.utils import tree_flatten

from devtools.release_writer import write_release
from mlx_hyds.models import build, read_config
from mlx_hyds.tools.demo import SAMPLES
from training.configs import CONFIGS, SCHEDULES
from training.stages import practise_stories, train_drafter, train_trunk
from training.tokenizer import write_tokenizer


def seeded(seed: int) -> Random:
    mx.random.seed(seed)
    return Random(seed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("model_type", choices=CONFIGS)
    parser.add_argument("--out", type=Path, default=SAMPLES, help="default: the package's samples")
    parser.add_argument(
        "--trunk", type=Path, help="a .safetensors file that keeps the first stage, or stands in"
    )
    args = parser.parse_args()
    config, schedule = CONFIGS[args.model_type], SCHEDULES[args.model_type]
    folder = args.out / args.model_type

    tokenizer = write_tokenizer(folder, args.model_type)
    rng = seeded(0)
    network = build(read_config(config))
    if args.trunk and args.trunk.exists():
        network.load_weights(str(args.trunk))
    else:
        train_trunk(network, tokenizer, rng, schedule.trunk_steps)
        if args.trunk:
            network.save_weights(str(args.trunk))
    practise_stories(
        network, tokenizer, seeded(2), schedule.story_steps, schedule.stories_sparse_from
    )
    train_drafter(
        network, tokenizer, seeded(1), schedule.drafter_steps, schedule.drafter, schedule.depth
    )
    write_release(folder, config, dict(tree_flatten(network.parameters())))


if __name__ == "__main__":
    main()
