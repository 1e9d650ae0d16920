"""Benchmarks of active learning and of audits."""
