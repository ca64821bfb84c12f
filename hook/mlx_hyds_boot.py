"""Registers mlx_hyds with mlx-lm, which has no plug-in interface, once a program imports mlx-lm.

Every Python start in the environment runs this file, so it imports next to nothing.
"""

import sys

started = False  # whether Python ran the hook by itself, as stock tools need
_watching = False


def start():
    """The entry point of the .pth and .start files."""
    global started
    started = True
    watch()


def watch():
    global _watching
    if _watching:
        return
    _watching = True
    if "mlx_lm" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def _register():
    # This runs for users of every other model too, and a fault of ours must not stop them.
    try:
        from mlx_hyds.plugin.register import register

        register()
    except Exception as error:
        print(f"mlx_hyds: could not register with mlx-lm: {error!r}", file=sys.stderr)


class _Watcher:
    def find_spec(self, name, path=None, target=None):
        if name != "mlx_lm":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_register(module):
            execute(module)
            if module.__name__ == name:  # a loader may serve several modules
                _register()

        spec.loader.exec_module = execute_and_register
        return spec
