"""Where a Mac's time would go, kernel by kernel. docs/performance.md has its method and errors."""
