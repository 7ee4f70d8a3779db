"""Measurements. Run one with `python -m benchmarks.NAME`; its JSON goes to benchmarks/results/."""
