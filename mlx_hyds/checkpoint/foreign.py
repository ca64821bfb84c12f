"""Refuses checkpoints and adapters in other programs' formats, by the format's name."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator

from mlx_hyds.checkpoint.files import Files
from mlx_hyds.errors import InputError

_START_OVER = "start from the release, or from an MLX conversion"
_ADAPTERS = "only the adapters that mlx_lm.lora writes can be applied"

# What tensors' names give away. A config may not: NVIDIA's NVFP4 uploads call themselves FP8.
_TENSORS = {
    "NVFP4 weights with a global scale": r"weight_scale_2|(weight_)?global_scale",
    "packed compressed-tensors weights": r"weight_packed",
    "AWQ, GPTQ or AutoRound weights": r"qweight",
    "bitsandbytes weights": r"absmax|SCB",
    "ExLlama (EXL2 or EXL3) weights": r"q_weight|trellis",
    "HQQ weights": r"W_q",
    "a PEFT adapter": r"lora_(embedding_)?[AB]",
}
_FILES = {
    "a PEFT adapter": r"(.*/)?adapter_model\.(safetensors|bin)",
    "GGUF weights": r".*\.gguf",
    "PyTorch's pickled weights": r".*pytorch_model.*\.bin|.*\.pth?",
}


def refuse_foreign_tensors(where: str, names: Iterable[str]) -> None:
    words = {word for name in names for word in name.split(".")}
    _refuse(where, words, _TENSORS)


def refuse_foreign_files(files: Files) -> None:
    """For a folder or repository that lacks a file that we need."""
    _refuse(files.name, files.listing() + files.listing(depth=1), _FILES)


def refuse_foreign_file(path: str) -> None:
    _refuse(path, [path], _FILES)


def _refuse(where: str, texts: Collection[str], patterns: dict[str, str]) -> None:
    for kind, pattern in patterns.items():
        if any(re.fullmatch(pattern, text) for text in texts):
            advice = _ADAPTERS if "adapter" in kind else _START_OVER
            raise InputError(f"{where} holds {kind}, which mlx_hyds cannot read: {advice}")


@contextlib.contextmanager
def blaming_a_foreign_format(files: Files) -> Iterator[None]:
    """Names another program's format, if the config declares one, in an error about the tensors.

    The declaration alone refuses nothing: conversions often keep their source's.
    """
    try:
        yield
    except InputError as error:
        declared = (files.read_json("config.json") or {}).get("quantization_config")
        method = declared.get("quant_method") if isinstance(declared, dict) else None
        if method in (None, "fp8") or "mxfp" in str(declared).lower():
            raise
        raise InputError(
            f"{files.name} is quantized with {method!r}, in a way that mlx_hyds cannot read "
            f"({error}): {_START_OVER}"
        ) from None
