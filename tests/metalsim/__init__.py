"""Runs programs and tests on simulated Metal. The simulator itself is `devtools.metalsim`."""

from devtools.metalsim import simulate

__all__ = ["simulate"]
