"""The engines compared, behind one interface. Each imports its package only when it is made."""

import sys
from pathlib import Path
from typing import Any

import mlx.core as mx

OURS = "mlx_hyds"


def hide_torch() -> None:
    """Only our tests need it, but transformers would import it, and slow the collector too."""
    sys.modules["torch"] = None


class Engine:
    model: Any

    def forward(self, ids: mx.array, cache: list) -> mx.array:
        return self.model(ids, cache=cache)

    def save(self, file: str, cache: list) -> None:
        """mlx-lm cannot save the peers' caches, so they are timed on the arrays alone."""
        from devtools.graphcount.session import arrays_in

        mx.save_safetensors(file, {str(n): array for n, array in enumerate(arrays_in(cache))})


class MlxHyds(Engine):
    def __init__(self) -> None:
        import mlx_hyds.models.deepseek_v4.architecture
        import mlx_hyds.plugin.model
        import mlx_hyds.plugin.tokenizer  # noqa: F401

    def load(self, folder: Path) -> None:
        from mlx_lm.utils import load_model

        self.model = load_model(folder, lazy=True)[0]

    def render(self, messages: list[dict]) -> str:
        from mlx_hyds.chat.deepseek_v4 import Template

        return Template(None)(messages, add_generation_prompt=True)

    def save(self, file: str, cache: list) -> None:
        from mlx_lm.models.cache import save_prompt_cache

        save_prompt_cache(file, cache)


class RapidMlx(Engine):
    def __init__(self) -> None:
        from rapid_mlx.models import deepseek_v4

        self.classes = deepseek_v4.Model, deepseek_v4.ModelArgs

    def load(self, folder: Path) -> None:
        from mlx_lm.utils import load_model

        self.model = load_model(folder, lazy=True, get_model_classes=lambda config: self.classes)[0]

    def render(self, messages: list[dict]) -> str:
        from rapid_mlx.utils.deepseek_v4_0731 import encode_messages

        return encode_messages(messages)


class MlxVlm(Engine):
    def __init__(self) -> None:
        import mlx_vlm.models.deepseek_v4  # noqa: F401

    def load(self, folder: Path) -> None:
        from mlx_vlm.utils import load_model

        self.model = load_model(folder, lazy=True).language_model

    def forward(self, ids: mx.array, cache: list) -> mx.array:
        return self.model(ids, cache=cache).logits

    def render(self, messages: list[dict]) -> str:
        from mlx_vlm.models.deepseek_v4.encoding_dsv4 import encode_messages

        return encode_messages(messages, "thinking")


# By the name of the package on PyPI.
ENGINES = {OURS: MlxHyds, "mlx-vlm": MlxVlm, "rapid-mlx": RapidMlx}
