import random

import numpy as np

from mlx_hyds.draft.lookup import LONG_MATCH, SHORT_MATCH, History


def slow_match(tokens, depth):
    for length in range(LONG_MATCH, SHORT_MATCH - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return length, (tokens[end:] * depth)[:depth]
    return None


def test_the_latest_of_the_longest_matches_is_continued():
    rng, lengths = random.Random(0), set()
    for _ in range(40):
        tokens, history = [], History(np.array([], np.uint32))
        assert history.match(3) is None
        for _ in range(60):
            tokens.append(rng.choices([0, 1, 129279], [8, 1, 1])[0])
            history.append(tokens[-1])
            match = history.match(5)
            assert match == slow_match(tokens, 5)
            lengths.add(match and match.length)
    assert lengths == {None, *range(SHORT_MATCH, LONG_MATCH + 1)}
