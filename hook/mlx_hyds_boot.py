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
        print(f"mlx_hyds: could not register with mlx-lm: {error}", file=sys.stderr)


class _Watcher:
    """Lets the other finders find mlx-lm, and registers once its loader has run."""

    searching = False  # another hook may ask all the finders too, this one included

    def find_spec(self, name, path=None, target=None):
        if name != "mlx_lm" or self.searching:
            return None
        self.searching = True
        try:
            spec = self._ask_later_finders(name, path, target)
        finally:
            self.searching = False
        if spec is not None:
            try:  # noqa: SIM105 (contextlib would be one more import at every start)
                spec.loader.exec_module = _then_register(spec.loader.exec_module)
            except AttributeError:  # a namespace package, or a loader that cannot be changed
                pass
        return spec

    def _ask_later_finders(self, *query):
        """The earlier ones have declined, or are the ones that ask."""
        finders = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else finders:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(*query)):
                return spec
        return None


def _then_register(execute):
    def exec_module(module):
        execute(module)
        if module.__name__ == "mlx_lm":  # a loader may serve several modules
            _register()

    return exec_module
