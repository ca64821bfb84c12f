"""Everything in the output but the weights: config, tokenizer, licence and model card."""

import codecs
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Self

from huggingface_hub import ModelCardData

from mlx_hyds.checkpoint.files import Files, encode_json, parse_json
from mlx_hyds.checkpoint.formats import VERSIONS, dtype_name
from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.converter.licence import licence_in_words, licence_metadata
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.report import caveats, format_table
from mlx_hyds.models import architecture_of
from mlx_hyds.models.config_fields import INT8_PREFILL

COPIED = re.compile(
    r"tokenizer\.(json|model)|(vocab|special_tokens_map|added_tokens)\.json|merges\.txt"
    r"|chat_template\.jinja|(?i:licen[sc]e|notice)[\w.-]*"
)
# These name code in the source's folder, which is neither copied nor run.
_CODE_KEYS = ("auto_map", "model_file")
FITTED = "fitted.json"  # what `--fit` made the model for
CARD = "README.md"
WRITTEN = "config.json", "generation_config.json", "tokenizer_config.json", FITTED, CARD
_ORIGIN = re.compile(
    r"(?m)^Converted by mlx_hyds from (?:\[([\w./-]+)\].*`(\w+)`|a local folder, `([\w.+-]*)`)"
)
_COPIES = re.compile(r"(?m)^Copied from the source: (.*)\.$")
# Where an earlier version's card lists no copies, a file with such a name is taken for the user's.
_UNUSUAL = re.compile(r"(?i)(licen[sc]e|notice)(?!(\.txt|\.md)?$)")


class Origin(NamedTuple):
    """What a model was converted from: a hub id and its commit, or a folder's name and None."""

    name: str
    commit: str | None

    @classmethod
    def of(cls, files: Files) -> Self:
        if isinstance(files, HubFiles):
            return cls(files.name, files.commit)
        return cls.of_folder(Path(files.name))

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        """Only the folder's own name: the path says who you are, and the card may be uploaded."""
        return cls(re.sub(r"[^\w.+-]", "_", folder.resolve().name), None)


def origin_of(folder: Path) -> Origin | None:
    """The origin that a folder's model card states, if the converter wrote that card."""
    found = _ORIGIN.search(_read_card(folder))
    return Origin(found[1] or found[3], found[2]) if found else None


def copies_in(folder: Path) -> set[str]:
    """The files of a converted folder that are its source's. The user's may have like names."""
    names = filter(COPIED.fullmatch, (path.name for path in folder.glob("*")))
    if listed := _COPIES.search(_read_card(folder)):
        return set(names) & set(listed[1].split("`"))
    return {name for name in names if not _UNUSUAL.match(name)}


def _read_card(folder: Path) -> str:
    card = folder / CARD
    return card.read_text("utf-8", errors="replace") if card.is_file() else ""


def small_files(plan: Plan) -> dict[str, bytes]:
    files = plan.source.checkpoint.files
    copied = sorted(filter(COPIED.fullmatch, files.listing()))
    contents = {file: _copy(files, file) for file in copied}
    if (generation := files.read_json("generation_config.json")) is not None:
        contents["generation_config.json"] = encode_json(generation)
    tokenizer = _without(files.read_json("tokenizer_config.json") or {}, *_CODE_KEYS)
    chat = architecture_of(plan.source.config).chat
    if tokenizer := tokenizer | chat.tokenizer_additions(files.read_small):
        contents["tokenizer_config.json"] = encode_json(tokenizer)
    if plan.preferences:
        contents[FITTED] = encode_json({"version": 1, "preferences": plan.preferences})
    card = _card(plan, copied).encode()
    return contents | {"config.json": encode_json(_config(plan)), CARD: card}


def _copy(files: Files, file: str) -> bytes:
    """A file's bytes, less any byte-order mark, which the tokenizer's libraries cannot read."""
    data = (files.read_small(file) or b"").removeprefix(codecs.BOM_UTF8)
    if file.endswith(".json"):
        parse_json(data, files.describe(file))
    return data


def try_it(model: str) -> str:
    """A first command to try. mlx-lm's defaults are greedy, and would stop in mid-reasoning."""
    return f'mlx_lm.generate --model {model} --prompt "Hello" --max-tokens 8192 --temp 1.0'


def _without(table: dict, *keys: str) -> dict:
    return {key: value for key, value in table.items() if key not in keys}


def _inherited(source: dict, dtype: str) -> dict:
    """The source's config, without what describes tensors that the output does not have."""
    outdated = "quantization", "quantization_config", *VERSIONS
    of_pictures = "vision_config", "mrope_interleaved"  # transformers warns of the second
    config = _without(source, *outdated, *of_pictures, *_CODE_KEYS)
    for key in ("text_config", "rope_parameters"):
        if isinstance(nested := config.get(key), dict):
            config[key] = _inherited(nested, dtype)
    return config | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


def _config(plan: Plan) -> dict:
    config = _inherited(plan.source.raw_config, dtype_name(plan.dtype))
    for target in plan.formats.values():
        config |= target.CONFIG
    config[INT8_PREFILL] = plan.allows_int8
    if plan.drafter != plan.source.drafter and "num_nextn_predict_layers" in config:
        config["num_nextn_predict_layers"] = 0
    modules = {
        name.removesuffix(".weight"): target
        for name, target in plan.formats.items()
        if target.quantized and target.portable  # mlx-lm makes a module of each that is listed
    }
    if modules:
        usual = Counter(modules.values()).most_common(1)[0][0]
        settings = usual.options | {path: f.options for path, f in modules.items() if f != usual}
        config |= {"quantization": settings, "quantization_config": settings}  # the hub reads this
    return config


def _card(plan: Plan, copied: list[str]) -> str:
    files = plan.source.checkpoint.files
    metadata = ModelCardData(library_name="mlx", pipeline_tag="text-generation", tags=["mlx"])
    for key, value in licence_metadata(plan.source).items():
        metadata[key] = value
    terms = f"\nLicence: {words}\n" if (words := licence_in_words(plan.source)) else ""
    name, commit = Origin.of(files)
    origin = f"a local folder, `{name}`, whose revision is not known"
    if commit is not None:
        metadata.base_model = name
        origin = f"[{name}](https://huggingface.co/{name}), revision `{commit}`"
    table = format_table(plan)
    table.insert(1, ["---"] * len(table[0]))
    rows = "\n".join(f"| {' | '.join(row)} |" for row in table)
    notes = "".join(f"\n{note}\n" for note in caveats(plan))
    return f"""---
{metadata.to_yaml()}
---

# {name} for MLX

Converted by mlx_hyds from {origin}.

Copied from the source: {", ".join(f"`{file}`" for file in copied) or "nothing"}.
{terms}
## Run it

Install mlx_hyds (see its README), which adds this architecture to mlx-lm. Then:

```sh
{try_it("FOLDER_OR_REPOSITORY")}
```

## Formats

{rows}
{notes}
## Recipe

To repeat the conversion, save this as a file and pass it to `mlx_hyds convert --recipe`.

```toml
{plan.recipe.as_toml()}```
"""


def card_section(title: str, text: str) -> bytes:
    """A section to append to the model card, for what is known only after the work."""
    return f"\n## {title}\n\n{text}\n".encode()
