"""Run `python -m benchmarks` and `python -m benchmarks.soak` from the repository root."""
