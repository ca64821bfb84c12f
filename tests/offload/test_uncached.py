import fcntl
import mmap
import os
import random
import sys

import numpy as np
import pytest

from mlx_hyds.errors import InputError
from mlx_hyds.offload.uncached import BUFFER_BYTES, PAGE, UncachedFile


def test_any_range_is_read_in_aligned_pages_with_the_cache_off(tmp_path, monkeypatch):
    chance = random.Random(0)
    (path := tmp_path / "file").write_bytes(data := chance.randbytes(2 * BUFFER_BYTES + 777))
    preadv, control, commands, addresses = os.preadv, fcntl.fcntl, set(), []

    def aligned(descriptor, buffers, offset):
        addresses.append(np.asarray(buffers[0]).ctypes.data)
        assert offset % PAGE == len(buffers[0]) % PAGE == addresses[-1] % 4096 == 0
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", aligned)
    monkeypatch.setattr(fcntl, "fcntl", lambda *args: commands.add(args[1:]) or control(*args))
    file, memory = UncachedFile(path), np.frombuffer(mmap.mmap(-1, len(data) + 1), np.uint8)
    ranges = [(0, len(data)), (len(data) - 1, len(data)), (PAGE, 2 * PAGE), (PAGE - 1, PAGE + 1)]
    for start, stop in ranges + [sorted(chance.sample(range(len(data)), 2)) for _ in range(12)]:
        for shift in (0, 1):
            memory[:] = 0
            addresses.clear()
            file.read(start, target := memory[shift : shift + stop - start])
            assert target.tobytes() == data[start:stop] and not memory[shift + len(target) :].any()
            straight = not shift and start % PAGE == 0 and len(target) >= PAGE
            assert (addresses[0] == target.ctypes.data) == straight
    on_a_mac = sys.platform == "darwin"
    assert commands == {(fcntl.F_NOCACHE, 1) if on_a_mac else (fcntl.F_SETFL, os.O_DIRECT)}
    for start, count in [(len(data) - 5, 6), (2 * BUFFER_BYTES, PAGE), (len(data) + 9, 1)]:
        with pytest.raises(InputError, match="truncated"):
            file.read(start, memory[:count])
