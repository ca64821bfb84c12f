"""A model is added as docs/models.md says: a config, a record, and one line in `MODEL_TYPES`."""

import json
import shutil
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import pytest

from devtools.releases import assert_same_arrays, read_checkpoint
from mlx_hyds import convert
from mlx_hyds.converter.calibrate.default_text import default_passages
from mlx_hyds.converter.calibrate.text import Encoder
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.model_types import MODEL_TYPES
from mlx_hyds.models import architecture_named
from mlx_hyds.models.hy_v4 import architecture as hy_v4
from mlx_hyds.models.hy_v4.config import HyV4Config
from mlx_hyds.plugin.register import register
from mlx_hyds.tools.demo import SAMPLES, WEATHER_TOOL
from tests.server.serving import serving, user


class CloneConfig(HyV4Config):
    model_type = "clone"


ARCHITECTURE = replace(hy_v4.ARCHITECTURE, title="A clone of Hy4", config=CloneConfig)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The Hy4 sample model under the name "clone"."""
    folder = shutil.copytree(SAMPLES / "hy_v4", tmp_path_factory.mktemp("clone") / "release")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "clone"}))
    return folder


@pytest.fixture(scope="module")
def converted(release):
    out = release.with_name("converted")
    with pytest.raises(InputError, match="'clone' is not supported"):
        convert(release, out, quiet=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODEL_TYPES, "clone", __name__)
        patch.setattr(mlx_lm.utils, "MODEL_REMAPPING", dict(mlx_lm.utils.MODEL_REMAPPING))
        register()  # as the hook does when a program imports mlx-lm
        convert(release, out, quiet=True)
        yield out


@pytest.mark.parametrize("model_type", list(MODEL_TYPES))
def test_each_record_is_registered_under_its_configs_type(model_type):
    assert architecture_named(model_type).config.model_type == model_type


def test_the_clone_converts_as_hy4_does(converted, tmp_path):
    convert(SAMPLES / "hy_v4", tmp_path / "hy4", quiet=True)
    config, arrays = read_checkpoint(converted)
    assert config["model_type"] == "clone"
    assert_same_arrays(arrays, read_checkpoint(tmp_path / "hy4")[1])


def test_the_clone_is_calibrated_on_text_in_its_own_markup(release, converted):
    encode = Encoder.of(open_source(release))
    assert default_passages(encode, "clone", 2, 512) == default_passages(encode, "hy_v4", 2, 512)


def test_stock_mlx_lm_loads_the_clone(converted):
    clone, tokenizer = mlx_lm.load(str(converted))
    hy4, hy4_tokenizer = mlx_lm.load(str(SAMPLES / "hy_v4"))
    assert (clone.model_type, clone.drafter_kind) == ("clone", "mtp")
    prompt = tokenizer.apply_chat_template(user("Hello!"), add_generation_prompt=True)
    assert prompt == hy4_tokenizer.apply_chat_template(user("Hello!"), add_generation_prompt=True)
    assert mx.array_equal(clone(mx.array([prompt])), hy4(mx.array([prompt])))


def test_the_clone_is_served_and_calls_a_tool(converted):
    with serving(converted) as served:
        reply = served.openai.chat.completions.create(
            model="any",
            messages=user("What is the weather in Paris?"),
            tools=[WEATHER_TOOL],
            temperature=0,
        )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Paris"}')
