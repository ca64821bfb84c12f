import inspect
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.generate import GenerationBatch, generate_step
from mlx_lm.models import cache
from mlx_lm.tuner import utils as tuner

from devtools.releases import assert_same_arrays, read_checkpoint
from devtools.stand_ins import write_babbler
from devtools.tiny import CONFIGS, random_tokens, tiny_model
from mlx_hyds.errors import InputError
from mlx_hyds.plugin.loading import loading
from mlx_hyds.plugin.register import hook_active, register

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


WRAPPED = [
    *(utils.load_model, utils._load_tokenizer, utils.sharded_load, utils.save, utils.save_model),
    *(utils._download, tuner.load_adapters, cache.make_prompt_cache, cache.save_prompt_cache),
    *(generate_step, GenerationBatch._step),
]


def sketch(function, extra=""):
    """Source for a function with the real one's parameters, that returns what it was given."""
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(name if parameter.default is parameter.empty else f"{name}=None")
    return f"def stock({', '.join(words)}, {extra}): return locals()\n"


def write_mlx_lm(folder, version=mlx_lm.__version__, extra=""):
    """A sketch of mlx-lm with its real signatures: importing the real one takes seconds."""
    for package in ("models", "tuner"):
        (folder / "mlx_lm" / package).mkdir(parents=True, exist_ok=True)
    names = ["load_model", "_load_tokenizer", "sharded_load", "save", "save_model", "_download"]

    def sketches(module, names):
        each = (sketch(getattr(module, n), extra) + f"{n} = stock\ndel stock\n" for n in names)
        return "".join(each)

    sources = {
        "__init__": f"__version__ = {version!r}\nfrom . import convert, generate, utils",
        "utils": "MODEL_REMAPPING = {}\nload_config = lambda _: {}\n" + sketches(utils, names),
        "models/cache": sketches(cache, ["make_prompt_cache", "save_prompt_cache"]),
        "tuner/utils": sketches(tuner, ["load_adapters"]),
        "generate": "from .models.cache import make_prompt_cache\n"
        "class GenerationBatch:\n    def _step(self): pass\n"
        + sketches(sys.modules["mlx_lm.generate"], ["generate_step"]),
        "convert": "from .utils import save",
    }
    for name, source in sources.items():
        (folder / f"mlx_lm/{name}.py").write_text(source)


@pytest.fixture
def python(tmp_path):
    """Runs code against the sketch of mlx-lm."""
    write_mlx_lm(tmp_path)

    def run(code, *flags, **environment):
        command = [sys.executable, "-B", *flags, "-c", code]
        options = {"cwd": tmp_path, "env": os.environ | environment, "text": True}
        return subprocess.run(command, capture_output=True, check=True, **options)

    return run


REMAPPED = "import mlx_lm; print(sorted(mlx_lm.utils.MODEL_REMAPPING))"
OURS = "['deepseek_v4', 'hy_v4', 'hy_v4_flash', 'hy_v4_vl']\n"


def test_importing_mlx_lm_is_enough(python):
    assert hook_active()
    assert python(REMAPPED).stdout == OURS
    assert python(REMAPPED, MLX_HYDS="off").stdout == "[]\n"


SERVER = "class ResponseGenerator:\n    def generate(self): pass\n"
IS_WRAPPED = "print(hasattr(ResponseGenerator.generate, '__wrapped__'))"


def test_the_server_is_wrapped_however_it_starts(python, tmp_path):
    loads_ours = "from mlx_hyds.plugin import server; server.wrap_running()"
    main = f"if __name__ == '__main__': {loads_ours}; {IS_WRAPPED}"
    (tmp_path / "mlx_lm/server.py").write_text(SERVER + main)
    as_main = "import runpy; runpy.run_module('mlx_lm.server', None, '__main__', True)"
    for code in (f"from mlx_lm.server import *; {IS_WRAPPED}", as_main):
        assert python(code).stdout == "True\n"


def test_other_programs_pay_for_no_imports(python):
    code = "import sys, mlx_hyds; print(sorted(m for m in sys.modules if m.startswith('mlx')))"
    assert python(code).stdout == "['mlx_hyds', 'mlx_hyds_boot']\n"


@pytest.mark.parametrize("imports", ["mlx_hyds, mlx_lm", "mlx_lm, mlx_hyds"])
def test_our_own_import_stands_in_for_a_skipped_hook(python, imports):
    active = "from mlx_hyds.plugin.register import hook_active; print(hook_active())"
    path = os.pathsep.join([str(ROOT), *sys.path])
    done = python(f"import {imports}; {REMAPPED}; {active}", "-S", PYTHONPATH=path)
    assert done.stdout == OURS + "False\n"


UNTOUCHED = f"""{REMAPPED}
modules = (mlx_lm.utils, mlx_lm.models.cache, mlx_lm.generate, mlx_lm.convert)
assert not any(hasattr(value, "__wrapped__") for m in modules for value in vars(m).values())
assert not hasattr(mlx_lm.models.cache, "HydsCache")
"""


@pytest.mark.parametrize("version", ["0.9.0", "0.32.1", "0.33.0.dev1", "nightly"])
def test_an_untested_mlx_lm_is_left_untouched(python, tmp_path, version):
    write_mlx_lm(tmp_path, version)
    done = python(UNTOUCHED)
    assert done.stdout == "[]\n"
    (dependency,) = (d for d in PROJECT["dependencies"] if d.startswith("mlx-lm"))
    assert f"need {dependency}, and this is {version}" in done.stderr


@pytest.mark.parametrize(
    "name", ["tokenizer_config_extra", "sharded_load", "max_kv_size", "MODEL_REMAPPING", "_step"]
)
def test_an_mlx_lm_that_lacks_a_name_is_left_untouched(python, tmp_path, name):
    for file in tmp_path.rglob("*.py"):
        file.write_text(file.read_text().replace(name, "renamed"))
    done = python(UNTOUCHED.replace(REMAPPED, "import mlx_lm"))
    assert name in done.stderr


def test_new_arguments_reach_mlx_lm(python, tmp_path):
    write_mlx_lm(tmp_path, extra="new=0, **more")
    code = """
from mlx_lm import convert, generate, utils
calls = [(utils.load_model, 1), (utils._load_tokenizer, 1), (convert.save, 5)]
for function, count in [*calls, (utils.save_model, 2), (generate.make_prompt_cache, 1)]:
    given = function(*"abcde"[:count], new=1, newer=2)
    assert given == function.__wrapped__(*"abcde"[:count], new=1, newer=2)
print(generate.make_prompt_cache("model", 8, "by position")["new"])
"""
    assert python(code).stdout == "by position\n"


def test_the_wrappers_have_the_real_signatures_wherever_mlx_lm_imports_them():
    for wrapper in WRAPPED:
        stock = wrapper.__wrapped__
        assert inspect.signature(wrapper) == inspect.signature(stock)
        for name in [name for name in sys.modules if name.startswith("mlx_lm.")]:
            if name != "mlx_lm.tokenizer_utils":  # which defines one, and never calls it
                assert not any(value is stock for value in vars(sys.modules[name]).values()), name


OTHER_HOOK = """
import importlib.util, sys

class Other:
    busy = False

    def find_spec(self, name, path=None, target=None):
        if name != "mlx_lm" or self.busy:
            return None
        {search}
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), print("other"))
        return spec

sys.meta_path.insert({place}, Other())
"""
ASKS_THE_REST = (
    "spec = next(filter(None, (f.find_spec(name, path) for f in sys.meta_path if f is not self)))"
)
ASKS_IMPORTLIB = "self.busy = True; spec = importlib.util.find_spec(name); self.busy = False"


@pytest.mark.parametrize("search", [ASKS_THE_REST, ASKS_IMPORTLIB], ids=["rest", "importlib"])
@pytest.mark.parametrize(
    "place", [0, "[type(f).__name__ for f in sys.meta_path].index('_Watcher') + 1"]
)
def test_beside_another_import_hook_both_run_once(python, search, place):
    done = python(OTHER_HOOK.format(search=search, place=place) + REMAPPED)
    assert done.stdout == "other\n" + OURS


def test_when_mlx_lm_gains_the_types(python, tmp_path):
    (tmp_path / "mlx_lm/models/hy_v4.py").touch()
    (tmp_path / "mlx_lm/models/hy_v4_flash.py").touch()
    ours = "import sys; sys.modules['mlx_hyds.plugin.model'] = sys"
    done = python(f"{ours}; {REMAPPED}; import mlx_lm.models.hyds_hy_v4")
    assert "hy_v4_flash" not in done.stdout
    assert done.stderr.count("MLX_HYDS=off") == 1


@pytest.mark.parametrize("model_type", CONFIGS)
def test_stock_load_builds_our_model_and_tells_it_the_folder(tmp_path, model_type):
    register()
    assert not hasattr(utils.load_model.__wrapped__, "__wrapped__")
    model, tokenizer = mlx_lm.load(str(write_babbler(tmp_path, model_type)))
    assert (type(model).__module__, model.model_type) == ("mlx_hyds.plugin.model", model_type)
    assert tokenizer.has_thinking and tokenizer.has_tool_calling

    seen = []

    def classes(config):
        seen.append(loading().files.folder)
        return utils._get_classes(config)

    utils.load_model(tmp_path, get_model_classes=classes)
    assert (seen, loading()) == ([tmp_path], None)


def test_a_neighbouring_type_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "hy_v4_flash"}))
    with pytest.raises(InputError, match="Hy4-flash, a different architecture"):
        utils.load_model(tmp_path, strict=False)
    assert "deepseek_v41" not in utils.MODEL_REMAPPING


def test_max_kv_size_is_refused_for_our_models_only():
    model, other = tiny_model("hy_v4"), nn.Sequential(nn.Identity())
    with pytest.raises(InputError, match="--kv-bits"):
        next(generate_step(random_tokens(3)[0], model, max_kv_size=8))
    with pytest.raises(InputError, match="--kv-bits"):
        cache.make_prompt_cache(model, 8)  # as chat and cache_prompt call it
    assert cache.make_prompt_cache(other, 8)[0].max_size == 8


def test_a_subclass_from_elsewhere_is_ours_too():
    model = tiny_model("hy_v4")
    mine = type("Mine", (type(model),), {"__module__": "__main__"})(model.config)
    with pytest.raises(InputError, match="--kv-bits"):
        cache.make_prompt_cache(mine, max_kv_size=8)


@pytest.mark.parametrize("name", ["flash [4-bit]", "what?", "[a]/flash *"])
def test_a_folder_whose_name_looks_like_a_pattern(tmp_path, name):
    (tmp_path / "[a]").mkdir()
    folder = write_babbler(tmp_path / name, "deepseek_v4")
    (folder / "generation_config.json").write_text("{}")
    for match in ("flash 4", "whatz", "a/flash 2"):
        (tmp_path / match).mkdir(parents=True)
        (tmp_path / match / "model.safetensors").write_text("another model's")
    model, tokenizer, config = mlx_lm.load(str(folder), lazy=True, return_config=True)
    assert_same_arrays(dict(tree_flatten(model.parameters())), read_checkpoint(folder)[1])

    utils.save(tmp_path / "copy", folder, model, tokenizer, config)
    assert (tmp_path / "copy/generation_config.json").exists()
