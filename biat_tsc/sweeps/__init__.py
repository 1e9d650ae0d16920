"""Sweeps: the papers' tables as grids of runs, their execution and their scores."""
