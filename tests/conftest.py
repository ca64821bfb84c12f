import pytest

from tests.metalsim import simulate


@pytest.fixture
def metal(monkeypatch):
    """Run our kernels, simulated unless this is a Mac, and yield the record of their launches."""
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    with simulate() as record:
        yield record
