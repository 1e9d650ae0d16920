"""`adapt` on labeled pairs of domains: `python -m benchmarks.accuracy --help`."""
