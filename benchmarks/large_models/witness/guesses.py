"""What a router chooses when it is run early, made only as good as it is published to be.

Granite's routing is far easier to guess than Flash's, so its own early choices are not used.
"""

import numpy as np

# On Flash, four guesses covered 46% of the next layer's misses, and wasted 0.4 reads for each
# useful one (ds4#849). Choices past the fourth are assumed to cover nothing.
GUESSES, COVERED, WASTED = 4, 0.46, 0.4


class EarlyRouter:
    def __init__(self) -> None:
        self._chance, self._layers, self._misses = np.random.default_rng(0), 0, 0

    def choose(self, chosen: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """In place of one token's `chosen` experts [k], given which of the layer's are `absent`.

        Wasted reads fall on all layers alike, whether or not they have a miss.
        """
        chance, misses = self._chance, chosen[absent[chosen]]
        self._layers, self._misses = self._layers + 1, self._misses + len(misses)
        right = misses[chance.random(len(misses)) < COVERED]
        count = chance.poisson(WASTED * COVERED * self._misses / self._layers)
        wrong = chance.permutation(np.setdiff1d(np.flatnonzero(absent), chosen))[:count]
        held = np.resize([*chance.permutation(np.flatnonzero(~absent)), -1], len(chosen))
        best = np.concatenate([wrong, right, held])[:GUESSES]
        return np.concatenate([chance.permutation(best), held[GUESSES:]])
