"""A tokenizer in which the dialogues' words are one token each, and all other text is bytes."""

import re
from collections import Counter
from pathlib import Path
from random import Random

from mlx_lm import tokenizer_utils
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from devtools.stand_ins import ADDED_TOKENS, HY4_TEMPLATE, write_chat_files
from mlx_hyds.checkpoint.files import encode_json
from mlx_hyds.plugin import tokenizer as plugin
from training.configs import CONFIGS, GENERATION_CONFIGS
from training.dialogues import dialogue

# A word or a number with the space before it, or all that lies between two of those.
PIECES = r" ?[\p{L}_]+| ?\p{N}+|[^\p{L}\p{N}]+?(?= ?[\p{L}\p{N}]|\z)"

# The stand-in, but for the wording of its list of tools. The sample's weights know only this one.
HY4_SAMPLE_TEMPLATE = re.sub(
    ".*# Tools.*",
    "{%- for tool in tools or [] if not (tool.function or tool).defer_loading -%}\n"
    '  Tool: {"type": "function", "function": {{ bare(tool) }}} {% endfor -%}',
    HY4_TEMPLATE,
)


def write_tokenizer(folder: Path, model_type: str) -> plugin.ChatTokenizer:
    """Writes every file of a sample but its weights, and loads them as mlx-lm will."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_bytes(encode_json(CONFIGS[model_type]))
    (folder / "generation_config.json").write_bytes(encode_json(GENERATION_CONFIGS[model_type]))
    write_chat_files(folder, model_type)  # its tokenizer knows bytes only, but can render
    if model_type == "hy_v4":
        (folder / "chat_template.jinja").write_text(HY4_SAMPLE_TEMPLATE, encoding="utf-8")
    render = plugin.load(model_type, tokenizer_utils.load, folder).apply_chat_template

    added = ADDED_TOKENS[model_type]
    split = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    rng = Random(0)
    counts: Counter[str] = Counter()
    for messages, options, _ in (dialogue(rng, 3) for _ in range(2000)):
        text = render(messages, tokenize=False, **options)
        for between in re.split("|".join(map(re.escape, added)), text):
            counts.update(piece for piece, _ in split.pre_tokenize_str(between) if len(piece) > 1)
    tokens = [*added, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [
        word for word, _ in counts.most_common(CONFIGS[model_type]["vocab_size"] - len(tokens))
    ]

    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    return plugin.load(model_type, tokenizer_utils.load, folder)
