"""Where a Mac's time goes: projected tokens a second, kernel by kernel. See docs/performance.md."""
