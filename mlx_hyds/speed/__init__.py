"""Projected speed: where a Mac's time would go, kernel by kernel. See docs/performance.md."""
