"""Both are RuntimeErrors, as MLX raises for a kernel that cannot be built or launched."""


class CompileError(RuntimeError):
    """The source is not valid Metal."""


class KernelFault(RuntimeError):
    """A launch did something that is undefined or forbidden on a GPU."""
