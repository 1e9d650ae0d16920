"""Errors, file I/O, the cache, threads, devices, plugins and the package version."""

__version__ = "0.7.0"
