"""Benchmarks of this package, and the PyTorch baselines that it is compared with."""
