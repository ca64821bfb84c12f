"""DeepSeek-V4 and Hy4-Preview on Apple Silicon."""

import contextlib

# Python skips the start-up hook in some installs. A checkout that was never installed has none.
with contextlib.suppress(ModuleNotFoundError):
    import mlx_hyds_boot

    mlx_hyds_boot.watch()
