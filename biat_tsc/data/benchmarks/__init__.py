"""Published data sets: the papers' benchmarks and the demo's digits."""
