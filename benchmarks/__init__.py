"""Run each from the repository root, as in `python -m benchmarks.speed`. docs/benchmarks.md has the results."""
