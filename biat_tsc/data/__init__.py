"""Loads the datasets that `config.data` describes. This package imports no JAX."""
