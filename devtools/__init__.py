"""The simulator, the graph counters and model fixtures, for tests, benchmarks and training."""
