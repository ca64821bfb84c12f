"""Text as the passages of token ids that calibration and comparison run."""

from pathlib import Path

from tokenizers import Tokenizer

from mlx_hyds.checkpoint.files import Files
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError
from mlx_hyds.models.config_fields import text_config
from mlx_hyds.paths import user_path

# More than any tokenizer packs into a token on average, so the rest of a file need not be read.
CHARACTERS_PER_TOKEN = 16


def read_text(path: str | Path, tokens: int) -> str:
    """Enough of the beginning of a file for that many tokens."""
    try:
        with user_path(path).open(encoding="utf-8-sig") as stream:
            text = stream.read(tokens * CHARACTERS_PER_TOKEN)
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text")
    if not text.strip():
        raise InputError(f"{path} holds no text")
    return text


class Encoder:
    """A checkpoint's tokenizer.json, which is data: no template or code of its is run."""

    def __init__(self, files: Files, vocabulary: int, bos: object = None) -> None:
        self._where, self._size = files.describe("tokenizer.json"), vocabulary
        if (data := files.read_small("tokenizer.json")) is None:
            raise InputError(f"{self._where} is missing, and text cannot be run without it")
        try:
            self._tokenizer = Tokenizer.from_buffer(data)
        except ValueError as error:
            raise InputError(f"{self._where} is no tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._opening = [bos] if isinstance(bos, int) and 0 <= bos < self._size else []

    @staticmethod
    def of(source: Source) -> "Encoder":
        bos = text_config(source.raw_config).get("bos_token_id")
        return Encoder(source.checkpoint.files, source.config.vocab_size, bos)

    @property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]

    def __call__(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if (largest := max(ids, default=0)) >= self._size:
            raise InputError(
                f"{self._where} gives token {largest}, but the model has only {self._size:,}"
            )
        return ids

    def passages(self, ids: list[int], length: int) -> list[list[int]]:
        """`ids` cut into passages of up to `length` tokens, each opened by the BOS token."""
        room = length - len(self._opening)
        return [self._opening + ids[start : start + room] for start in range(0, len(ids), room)]
