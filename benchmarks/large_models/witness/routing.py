"""A trained model's choices of experts, scaled to Flash's 6 of 256 in 43 layers.

    python -m benchmarks.large_models.witness.routing    records them again (needs 6 GB)

Granite chooses 8 of 32 experts in 24 layers. Its best six are kept, and each expert is cut in
eight by three fixed random planes through the router's input, so that like tokens still choose
alike. Flash's 40 routed layers take Granite's in order, each with planes of its own. The three
hash layers look the real tokens up in a random table. The stored recording is of the calibration
text of mlx_hyds 0.2, so a new one differs from it.
"""

from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("routing.npz")
TEXTS = {"prose": "english", "code": "code", "agent": "agent"}  # kinds of the calibration text
PASSAGES, PASSAGE = 2, 512  # of each, and their tokens
HASH_LAYERS, ROUTED_LAYERS, EXPERTS, CHOSEN, PLANES = 3, 40, 256, 6, 3
# How far off centre the planes lie, in standard deviations: more makes some experts more popular.
# It is set so that prose has Flash's published hit rate.
SKEW = 1.0
ZIPF_EXPONENT = 1.1  # set to give that rate too


def recorded() -> dict[str, np.ndarray]:
    """For each text, its experts [tokens, layers, CHOSEN]."""
    with np.load(RECORDED) as file:
        return {text: file[text].astype(int) for text in TEXTS}


def zipf(like: np.ndarray) -> np.ndarray:
    """Choices that no token or topic sways, by Zipf's law. Rare experts come up far more often than
    in a short text, so this is the hard case for a large pool."""
    chance = np.random.default_rng(0)
    scores = chance.gumbel(size=(*like.shape[:2], EXPERTS))
    scores[:, HASH_LAYERS:] -= ZIPF_EXPONENT * np.log(1 + np.arange(EXPERTS))
    return np.argpartition(-scores, CHOSEN)[..., :CHOSEN]


def run_granite() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Token ids [tokens], and for each of Flash's routed layers Granite's best experts
    [tokens, layers, CHOSEN] and the distances from their planes [tokens, layers, CHOSEN, PLANES].
    """
    from benchmarks.low_bits.granite import Granite
    from mlx_hyds.converter.calibrate.default_text import default_passages

    granite, chance = Granite(), np.random.default_rng(0)
    passages = [
        passage
        for kind in TEXTS.values()
        for passage in default_passages(granite.encode, "deepseek_v4", PASSAGES, PASSAGE, {kind: 1})
    ]
    depth, best, distances = granite.layers, [], []
    hidden = granite.embed(passages, opened=False)
    for layer in range(depth):
        hidden = granite.attend(layer, hidden)
        x, chosen, weights = (each.numpy() for each in granite.route(layer, hidden))
        chosen = np.take_along_axis(chosen, np.argsort(-weights)[:, :CHOSEN], -1)
        for _ in range(sum(n * depth // ROUTED_LAYERS == layer for n in range(ROUTED_LAYERS))):
            z = x @ chance.standard_normal((x.shape[1], EXPERTS // 2**PLANES * PLANES), np.float32)
            z = ((z - z.mean(0)) / z.std(0)).reshape(len(x), -1, PLANES)
            best.append(chosen)
            distances.append(np.take_along_axis(z, chosen[..., None], 1))
        hidden = granite.mix(layer, hidden, {})
    return np.ravel(passages), np.stack(best, 1), np.stack(distances, 1)


def scaled(ids: np.ndarray, best: np.ndarray, distances: np.ndarray) -> dict[str, np.ndarray]:
    """What `recorded` gives, from what `run_granite` does."""
    routed = best * 2**PLANES + (distances > SKEW) @ 2 ** np.arange(PLANES)
    distinct, which = np.unique(ids, return_inverse=True)
    table = np.random.default_rng(0).random((len(distinct), HASH_LAYERS, EXPERTS)).argsort()
    chosen = np.concatenate([table[which, :, :CHOSEN], routed], 1).astype(np.uint8)
    return dict(zip(TEXTS, np.split(chosen, len(TEXTS)), strict=True))


if __name__ == "__main__":
    np.savez_compressed(RECORDED, **scaled(*run_granite()))
