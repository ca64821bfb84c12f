import fcntl
import os
import random
import sys

import pytest

from mlx_hyds.errors import InputError
from mlx_hyds.offload.uncached import BUFFER_BYTES, PAGE, read_uncached


def test_any_range_is_read_in_aligned_pages_with_the_cache_off(tmp_path, monkeypatch):
    chance = random.Random(0)
    (path := tmp_path / "file").write_bytes(data := chance.randbytes(2 * BUFFER_BYTES + 777))
    preadv, control, commands = os.preadv, fcntl.fcntl, set()

    def aligned(descriptor, buffers, offset):
        assert offset % PAGE == len(buffers[0]) % PAGE == buffers[0].ctypes.data % 4096 == 0
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", aligned)
    monkeypatch.setattr(fcntl, "fcntl", lambda *args: commands.add(args[1:]) or control(*args))
    ranges = [(0, len(data)), (len(data) - 1, len(data)), (PAGE, 2 * PAGE), (PAGE - 1, PAGE + 1)]
    for start, stop in ranges + [sorted(chance.sample(range(len(data)), 2)) for _ in range(12)]:
        read_uncached(path, start, memoryview(target := bytearray(stop - start)))
        assert target == data[start:stop]
    on_a_mac = sys.platform == "darwin"
    assert commands == {(fcntl.F_NOCACHE, 1) if on_a_mac else (fcntl.F_SETFL, os.O_DIRECT)}
    with pytest.raises(InputError, match="truncated"):
        read_uncached(path, len(data) - 5, memoryview(bytearray(6)))
