"""Hyperparameters as arguments of a compiled step, so that their values share one compilation."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

PACKAGE = __name__.partition(".")[0]
PLACEHOLDER = "<traced>"


def split_hyperparameters[T](method: T) -> tuple[T, tuple[float, ...]]:
    """Returns `method` with `PLACEHOLDER` in each traced field, and the values of those fields.

    A class lists such fields in `traced_fields`. A value of 0 stays static, so that a term whose
    weight is 0 is not computed.
    """
    changes: dict[str, Any] = {}
    values: tuple[float, ...] = ()
    for name, value in _iterate_traced_fields(method):
        if dataclasses.is_dataclass(value):
            changes[name], nested_values = split_hyperparameters(value)
            values += nested_values
        elif value:
            changes[name] = PLACEHOLDER
            values += (float(value),)
    return _replace_fields(method, changes), values


def merge_hyperparameters[T](template: T, values: Iterator[Any]) -> T:
    """Inverts `split_hyperparameters`. It consumes `values`, which may be tracers."""
    changes = {}
    for name, value in _iterate_traced_fields(template):
        if dataclasses.is_dataclass(value):
            changes[name] = merge_hyperparameters(value, values)
        elif value == PLACEHOLDER:
            changes[name] = next(values)
    return _replace_fields(template, changes)


def is_nonzero(hyperparameter: float | jax.Array) -> bool:
    """Python's truth test for a field that may be traced, since only nonzero values are."""
    return isinstance(hyperparameter, jax.Array) or hyperparameter != 0


def _iterate_traced_fields(owner: Any) -> Iterator[tuple[str, Any]]:
    """A plugin does not inherit `traced_fields`: its own code may branch on those values."""
    cls = type(owner)
    if cls.__module__.startswith(f"{PACKAGE}.") or "traced_fields" in vars(cls):
        yield from ((name, getattr(owner, name)) for name in cls.traced_fields)


def _replace_fields(owner: Any, changes: dict[str, Any]) -> Any:
    return dataclasses.replace(owner, **changes) if changes else owner
