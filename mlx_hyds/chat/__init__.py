"""Prompt formats and the parsers of tool calls, free of mlx-lm."""

from typing import Any

from mlx_hyds.chat import sentences


def tokenizer_additions(model_type: str, read_file: sentences.ReadFile) -> dict[str, Any]:
    """What a conversion adds to tokenizer_config.json, so that it needs no other chat file."""
    found = sentences.read(read_file) if model_type == "deepseek_v4" else None
    return {sentences.CONFIG_KEY: found.to_config()} if found else {}
