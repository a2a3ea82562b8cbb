"""The training runs behind docs/evidence.md. See `python -m benchmarks.evidence --help`."""
