"""Attention and the indexer at the released models' sizes: random calls, and counts of them."""
