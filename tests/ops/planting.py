"""Plants a fault in a copy of the kernels' source."""

import shutil

from mlx_hyds.ops.runtime import kernel
from mlx_hyds.ops.runtime.dispatch import OPS


def plant(monkeypatch, folder, file, old, new):
    shutil.copytree(kernel.SOURCES, folder / "metal")
    path = folder / "metal" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    monkeypatch.setattr(kernel, "SOURCES", folder / "metal")
    for op in OPS.values():
        monkeypatch.setattr(op, "_launchers", {})
        op.forget()
