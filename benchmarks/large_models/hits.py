"""Hit rates on made-up routing of Flash's shape. Nobody has published the real routing."""

import heapq
from collections import OrderedDict

import numpy as np

from mlx_hyds.offload.residency import Residency

LAYERS, EXPERTS, TOP_K, TOKENS, WARM_UP = 43, 256, 6, 3000, 500


def routing(topic_length):
    """[tokens, layers, k]. Popularity follows Zipf's law, in an order that each topic redraws."""
    rng, chosen = np.random.default_rng(0), []
    for token in range(TOKENS):
        if token % topic_length == 0:
            order = rng.permuted(np.tile(np.arange(1, EXPERTS + 1), (LAYERS, 1)), axis=1)
        scores = rng.gumbel(size=order.shape) - np.log(order)
        chosen.append(np.argsort(-scores)[:, :TOP_K] + EXPERTS * np.arange(LAYERS)[:, None])
    return np.array(chosen)


def ours(chosen, slots):
    residency = Residency(LAYERS * EXPERTS, slots, LAYERS)
    for experts in chosen.reshape(-1, TOP_K):
        residency.use(experts)
        held = residency.slot_of[experts]
        if (held < 0).any():
            residency.admit(experts[held < 0], keep=held[held >= 0])
        yield from held >= 0


def least_recently_used(chosen, slots):
    held = OrderedDict()
    for expert in chosen.flatten().tolist():
        yield expert in held
        held[expert] = None
        held.move_to_end(expert)
        if len(held) > slots:
            held.popitem(last=False)


def optimum(chosen, slots):
    """Belady's: drop the expert whose next use is furthest."""
    uses = chosen.flatten().tolist()
    following, seen = [0] * len(uses), {}
    for time in reversed(range(len(uses))):
        following[time], seen[uses[time]] = seen.get(uses[time], len(uses)), time
    held, furthest = {}, []
    for expert, again in zip(uses, following, strict=True):
        yield expert in held
        while expert not in held and len(held) == slots:
            time, victim = heapq.heappop(furthest)
            if held.get(victim) == -time:
                del held[victim]
        held[expert] = again
        heapq.heappush(furthest, (-again, expert))


def run(scratch):
    print("| Routing | Experts held | Ours | LRU | Optimum |\n|---|---|---|---|---|")
    for name, topic_length in (("steady", TOKENS), ("new topic every 500 tokens", 500)):
        chosen = routing(topic_length)
        for share in (0.03, 0.2, 0.5):
            rates = [
                np.mean(
                    list(policy(chosen, int(share * LAYERS * EXPERTS)))[chosen[:WARM_UP].size :]
                )
                for policy in (ours, least_recently_used, optimum)
            ]
            print(f"| {name} | {share:.0%} |", " | ".join(f"{rate:.0%}" for rate in rates), "|")
