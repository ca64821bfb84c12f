import json
import os
import subprocess
import sys
from pathlib import Path

import mlx.nn as nn
import mlx_lm
import pytest
from mlx_lm import utils
from mlx_lm.generate import generate_step
from mlx_lm.models import cache

from devtools.stand_ins import write_babbler
from devtools.tiny import CONFIGS, random_tokens, tiny_model
from mlx_hyds.errors import InputError
from mlx_hyds.plugin.register import hook_active, loading, register

ROOT = Path(__file__).parents[2]


@pytest.fixture
def python(tmp_path):
    """Runs code against a sketch of mlx-lm: importing the real one takes seconds."""
    models = tmp_path / "mlx_lm/models"
    models.mkdir(parents=True)
    (tmp_path / "mlx_lm/__init__.py").write_text("from . import generate, utils")
    (tmp_path / "mlx_lm/utils.py").write_text(
        "MODEL_REMAPPING = {}\nload_model = _load_tokenizer = sharded_load = save_model = print"
    )
    (tmp_path / "mlx_lm/generate.py").touch()
    (models / "cache.py").write_text("make_prompt_cache = print")

    def run(code, *flags, **environment):
        command = [sys.executable, *flags, "-c", code]
        options = {"cwd": tmp_path, "env": os.environ | environment, "text": True}
        return subprocess.run(command, capture_output=True, check=True, **options)

    return run


REMAPPED = "import mlx_lm; print(sorted(mlx_lm.utils.MODEL_REMAPPING))"
OURS = "['deepseek_v4', 'hy_v4', 'hy_v4_flash', 'hy_v4_vl']\n"


def test_importing_mlx_lm_is_enough(python):
    assert hook_active()
    assert python(REMAPPED).stdout == OURS
    assert python(REMAPPED, MLX_HYDS="off").stdout == "[]\n"


def test_other_programs_pay_for_no_imports(python):
    code = "import sys, mlx_hyds; print(sorted(m for m in sys.modules if m.startswith('mlx')))"
    assert python(code).stdout == "['mlx_hyds', 'mlx_hyds_boot']\n"


@pytest.mark.parametrize("imports", ["mlx_hyds, mlx_lm", "mlx_lm, mlx_hyds"])
def test_our_own_import_stands_in_for_a_skipped_hook(python, imports):
    active = "from mlx_hyds.plugin.register import hook_active; print(hook_active())"
    path = os.pathsep.join([str(ROOT), *sys.path])
    done = python(f"import {imports}; {REMAPPED}; {active}", "-S", PYTHONPATH=path)
    assert done.stdout == OURS + "False\n"


def test_a_changed_mlx_lm_still_imports(python, tmp_path):
    (tmp_path / "mlx_lm/utils.py").write_text("MODEL_REMAPPING = {}")
    done = python(REMAPPED)
    assert done.stdout == "[]\n"
    assert "could not register" in done.stderr


def test_when_mlx_lm_gains_the_types(python, tmp_path):
    (tmp_path / "mlx_lm/models/hy_v4.py").touch()
    (tmp_path / "mlx_lm/models/hy_v4_vl.py").touch()
    ours = "import sys; sys.modules['mlx_hyds.plugin.hy_v4'] = sys"
    done = python(f"{ours}; {REMAPPED}; import mlx_lm.models.hyds_hy_v4")
    assert "hy_v4_vl" not in done.stdout
    assert done.stderr.count("MLX_HYDS=off") == 1


@pytest.mark.parametrize("model_type", CONFIGS)
def test_stock_load_builds_our_model_and_tells_it_the_folder(tmp_path, model_type):
    register()
    assert not hasattr(utils.load_model.__wrapped__, "__wrapped__")
    model, tokenizer = mlx_lm.load(str(write_babbler(tmp_path, model_type)))
    assert type(model).__module__ == f"mlx_hyds.plugin.{model_type}"
    assert tokenizer.has_thinking and tokenizer.has_tool_calling

    seen = []

    def classes(config):
        seen.append(loading().folder)
        return utils._get_classes(config)

    utils.load_model(tmp_path, get_model_classes=classes)
    assert (seen, loading()) == ([tmp_path], None)


def test_a_neighbouring_type_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "hy_v4_vl"}))
    with pytest.raises(InputError, match="vision"):
        utils.load_model(tmp_path, strict=False)
    assert "deepseek_v41" not in utils.MODEL_REMAPPING


def test_max_kv_size_is_refused_for_our_models_only():
    model, other = tiny_model("hy_v4"), nn.Sequential(nn.Identity())
    with pytest.raises(InputError, match="--kv-bits"):
        next(generate_step(random_tokens(3)[0], model, max_kv_size=8))
    with pytest.raises(InputError, match="--kv-bits"):
        cache.make_prompt_cache(model, 8)  # as chat and cache_prompt call it
    assert cache.make_prompt_cache(other, 8)[0].max_size == 8
