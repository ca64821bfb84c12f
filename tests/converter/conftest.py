import functools
import shutil

import pytest

from devtools.releases import small_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Gives a small release, written once and not to be changed."""

    @functools.cache
    def make(layout, drafter=None):
        return small_release(tmp_path_factory.mktemp(layout), layout, drafter=drafter)

    return make


@pytest.fixture
def source(release, tmp_path):
    """A small DeepSeek release that the test may change."""
    return shutil.copytree(release("fp4"), tmp_path / "source")
