"""This Mac's kernels: the self-check rejects wrong ones, and timing picks the fastest."""
