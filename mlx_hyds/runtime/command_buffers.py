"""How much of a decoding step MLX puts in one Metal command buffer.

MLX commits a buffer once the arrays bound in it pass 50 x 2^20 elements. It counts whole arrays, so
every kernel that touches the stacked experts ends one, at about 20 µs each.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import mlx.core as mx

from mlx_hyds.ops.runtime.slices import on_bulky

# A step must still take more buffers than the 10 that MLX lets be in flight. A cache is updated in
# place only once the buffer that last read it has completed: with fewer, each step would copy it.
LAUNCHES_PER_BUFFER = 50

# MLX commits when a limit is passed, not when it is reached.
LIMITS = {"MLX_MAX_OPS_PER_BUFFER": LAUNCHES_PER_BUFFER - 1, "MLX_MAX_MB_PER_BUFFER": 2**30}


@contextmanager
def large_command_buffers() -> Iterator[None]:
    """Lifts the limit on size for what this thread evaluates inside the `with` block.

    A limit that the user set in the environment stands. A buffer holds all its scratch arrays
    until it completes, and MLX's own limit is what bounds those. So keep prefill outside, and that
    limit returns for the rest of the block once a bulky call is built.
    """
    # `mx.config.get` cannot tell what the user set, as it remembers the first default it is given.
    unset = {name: limit for name, limit in LIMITS.items() if name not in os.environ}
    with ExitStack() as lifted, on_bulky(lifted.close):
        lifted.enter_context(mx.config.scoped_update(**unset))
        yield
