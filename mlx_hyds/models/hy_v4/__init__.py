"""Hy4-Preview."""
