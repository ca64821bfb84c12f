import pytest

from mlx_hyds.tools.demo import SAMPLES
from tests.server.scripted import ScriptedEngine
from tests.server.serving import serving


@pytest.fixture(scope="module")
def scripted():
    """A server for the wire formats, with DeepSeek's chat format and no model."""
    folder = SAMPLES / "deepseek_v4"
    with serving(folder, engine=ScriptedEngine(folder)) as served:
        yield served


@pytest.fixture
def served(scripted):
    scripted.engine.say("Hm.</think>Hello.")
    return scripted


@pytest.fixture(scope="module", params=["deepseek_v4", "hy_v4"])
def sample(request):
    """A server with the real engine and one of the sample models."""
    with serving(SAMPLES / request.param) as served:
        yield served
