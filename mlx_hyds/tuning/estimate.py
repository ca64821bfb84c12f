"""A model's speed on a chip, from a few lines of arithmetic. Nothing depends on it but messages.

docs/performance.md says how it compares with the speeds that other engines have published.
"""

from mlx_hyds.models import Config
from mlx_hyds.tuning.chip import Chip

CONTEXT = 8192
KEY_BYTES = 2  # of one cached channel

BANDWIDTH_SHARE = 0.9  # that a matrix-vector product reaches
LAYER_SECONDS = 130e-6  # for the launches that wait for each other, however little they read
LOW_END = 2 / 3  # of the formula's speed: it assumes that every kernel does well
# Of the peak FLOPS in prefill, without and with tensor units, as other engines reach them.
PREFILL_SHARE, TENSOR_PREFILL_SHARE = 0.6, 0.35
INT8_GAIN = 1.35  # of the weights' products, so that a short prompt gains oMLX's 32% (omlx#3548)

SSD_BANDWIDTH = 5e9  # assumed of a disk that cannot be measured
MISS_SECONDS = 0.5e-3  # beyond its bytes, for a layer that lacks an expert and has to run again
HIT_EXPONENT = 0.27  # holding a share s of the experts finds s^0.27 of them, on Zipf's routing


def token_seconds(config: Config, weight_bytes: int, chip: Chip, context: int = CONTEXT) -> float:
    """A step without drafts that reads `weight_bytes`, all from memory."""
    nbytes = weight_bytes + KEY_BYTES * config.keys_seen(context).total
    return nbytes / (BANDWIDTH_SHARE * chip.bandwidth) + config.num_hidden_layers * LAYER_SECONDS


def streaming_seconds(
    config: Config, expert_bytes: int, held: float, disk: float = SSD_BANDWIDTH
) -> float:
    """What a `disk` of so many bytes a second adds to a step that reads `expert_bytes`.

    A share `held` of the experts is in memory.
    """
    hit_rate = held**HIT_EXPONENT
    lacking_layers = config.num_hidden_layers * (1 - hit_rate**config.num_experts_per_tok)
    return expert_bytes * (1 - hit_rate) / disk + lacking_layers * MISS_SECONDS


def prompt_seconds(
    config: Config, weights: int, chip: Chip, tokens: int, int8: bool = False
) -> float:
    """A prompt of `tokens`, each of which is multiplied by so many `weights`, perhaps as `int8`."""
    keys = config.keys_seen(tokens // 2)
    products = weights / (INT8_GAIN if int8 else 1)
    products += config.num_attention_heads * (keys.attended + keys.values)
    products += config.index_n_heads * keys.scored
    share = TENSOR_PREFILL_SHARE if chip.tensor_units else PREFILL_SHARE
    return 2 * tokens * products / (share * chip.peak_flops(chip.tensor_units))


def streamed_prompt_seconds(computing: float, absent_bytes: float, disk: float) -> float:
    """A long chunk, which needs every expert and reads the absent ones while it computes."""
    return max(computing, absent_bytes / disk)


def speed_range(seconds: float) -> str:
    """The tokens a second to expect, such as "28 to 42", if the formula gives a step `seconds`."""
    digits = int(LOW_END / seconds < 10)
    return f"{LOW_END / seconds:,.{digits}f} to {1 / seconds:,.{digits}f}"
