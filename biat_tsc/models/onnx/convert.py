"""Converts a JAX function to an ONNX model, with one rule for each jaxpr primitive."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 18, 8  # ONNX Runtime supports these from version 1.14.
CONTRIB_OPSET = helper.make_opsetid("com.microsoft", 1)
# Functions are traced abstractly at this batch size. It is a prime larger than any layer, so its
# multiples are exactly the dimensions that depend on the batch size.
TRACED_BATCH_SIZE = 1_000_003


class UnsupportedOperationError(Exception):
    """The function contains an operation that has no conversion rule."""


class Graph:
    """Builds an ONNX graph. Its methods take and return value names."""

    def __init__(self, input_name: str):
        self.input_name = input_name
        self.model = helper.make_model(
            onnx.GraphProto(name="classifier"),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="biat_tsc",
            ir_version=IR_VERSION,
        )
        self._name_ids = itertools.count()
        self._unused_constants: dict[str, np.ndarray] = {}  # ONNX Runtime would warn about each.
        self._shared: dict[str, str] = {}

    def add_node(self, operator: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{operator}{next(self._name_ids)}"
        for x in filter(self._unused_constants.__contains__, inputs):
            self.model.graph.initializer.append(numpy_helper.from_array(self.pop_constant(x), x))
        self.model.graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def add_contrib_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Adds an operator that only ONNX Runtime implements."""
        if CONTRIB_OPSET not in self.model.opset_import:
            self.model.opset_import.append(CONTRIB_OPSET)
        return self.add_node(operator, *inputs, domain=CONTRIB_OPSET.domain, **attributes)

    def pop_constant(self, name: str) -> np.ndarray:
        """Removes a constant that no node has used, and returns its value."""
        return self._unused_constants.pop(name)

    def add_constant(self, value: Any, dtype: Any = np.int64) -> str:
        if any(map(_is_batch_dim, np.shape(value))):
            raise UnsupportedOperationError("a constant with a batch dimension")
        name = f"constant{next(self._name_ids)}"
        self._unused_constants[name] = np.asarray(value, _widen_dtype(dtype))
        return name

    def add_shared_constant(self, name: str, value: np.ndarray) -> str:
        """Adds one constant per `name`, so that ONNX Runtime can merge common subexpressions."""
        if name not in self._shared:
            self._shared[name] = self.add_constant(value, value.dtype)
        return self._shared[name]

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        sizes = [-1 if _is_batch_dim(size) else size for size in shape]
        return self.add_node("Reshape", x, self.add_constant(sizes))

    def transpose(self, x: str, axes: Sequence[int]) -> str:
        return x if list(axes) == sorted(axes) else self.add_node("Transpose", x, perm=list(axes))

    def add_shape(self, shape: Sequence[int]) -> str:
        """Returns a shape tensor, whose batch dimensions are computed at run time."""
        if not any(map(_is_batch_dim, shape)):
            return self.add_constant(shape)
        fixed = [0 if _is_batch_dim(size) else size for size in shape]
        per_sample = [size // TRACED_BATCH_SIZE if _is_batch_dim(size) else 0 for size in shape]
        count = self.add_node("Shape", self.input_name, end=1)
        offsets, factors = self.add_constant(fixed), self.add_constant(per_sample)
        return self.add_node("Add", offsets, self.add_node("Mul", factors, count))


def _is_batch_dim(size: int) -> bool:
    return size > 0 and size % TRACED_BATCH_SIZE == 0


def _widen_dtype(dtype: Any) -> np.dtype:
    """ONNX Runtime has no bfloat16 arithmetic on a CPU."""
    return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)


def _get_element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(_widen_dtype(dtype))


type Equation = Any
# A rule takes the graph, the equation, its input names and, as keywords, its parameters.
type Rule = Callable[..., str | list[str]]

_SAME_NAME = "abs add and cos div erf exp log max min mul neg not or pow sign sin sqrt sub tanh"
ELEMENTWISE = {name: name.capitalize() for name in _SAME_NAME.split()} | {"logistic": "Sigmoid"}
ELEMENTWISE |= {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater"}
ELEMENTWISE |= {"le": "LessOrEqual", "lt": "Less"}
ELEMENTWISE |= dict.fromkeys(["copy", "stop_gradient", "device_put"], "Identity")
REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}


def _convert_elementwise(g: Graph, e: Equation, *inputs: str, **_: Any) -> str:
    return g.add_node(ELEMENTWISE[e.primitive.name], *inputs)


def _convert_reduction(g: Graph, e: Equation, x: str, *, axes: Any, **_: Any) -> str:
    operator = REDUCTIONS[e.primitive.name]
    return g.add_node(operator, x, g.add_constant(axes), keepdims=0, noop_with_empty_axes=1)


def _convert_integer_pow(g: Graph, e: Equation, x: str, *, y: int, **_: Any) -> str:
    return g.add_node("Pow", x, g.add_constant(y, _get_output_aval(e).dtype))


def _convert_cast(g: Graph, e: Equation, x: str, **_: Any) -> str:
    return g.add_node("Cast", x, to=_get_element_type(_get_output_aval(e).dtype))


def _convert_erfc(g: Graph, e: Equation, x: str, **_: Any) -> str:
    return g.add_node("Sub", g.add_constant(1, _get_output_aval(e).dtype), g.add_node("Erf", x))


def _convert_is_finite(g: Graph, e: Equation, x: str, **_: Any) -> str:
    return g.add_node("Less", g.add_node("Abs", x), g.add_constant(np.inf, e.invars[0].aval.dtype))


def _convert_select(g: Graph, e: Equation, predicate: str, *cases: str) -> str:
    if e.invars[0].aval.dtype != bool:
        raise UnsupportedOperationError("select_n with an integer predicate")
    return g.add_node("Where", predicate, cases[1], cases[0])


def _convert_reshape(g: Graph, e: Equation, x: str, *, dimensions: Any = None, **_: Any) -> str:
    return g.reshape(g.transpose(x, dimensions or ()), _get_output_aval(e).shape)


def _convert_broadcast(g: Graph, e: Equation, x: str, **p: Any) -> str:
    shape = _get_output_aval(e).shape
    sizes = dict(zip(p["broadcast_dimensions"], _get_input_shape(e), strict=True))
    x = g.reshape(x, unsqueezed := tuple(sizes.get(axis, 1) for axis in range(len(shape))))
    return x if unsqueezed == shape else g.add_node("Expand", x, g.add_shape(shape))


def _convert_slice(g: Graph, e: Equation, x: str, **p: Any) -> str:
    strides = p["strides"] or [1] * len(_get_input_shape(e))
    spans = zip(p["start_indices"], p["limit_indices"], strides, _get_input_shape(e), strict=True)
    for axis, (start, end, stride, size) in enumerate(spans):
        if (start, end, stride) != (0, size, 1):
            x = _slice_axis(g, e, x, axis, start, end, stride)
    return x


def _convert_split(g: Graph, e: Equation, x: str, *, sizes: Any, axis: int) -> list[str]:
    spans = itertools.pairwise([0, *np.cumsum(sizes)])
    return [_slice_axis(g, e, x, axis, start, end) for start, end in spans]


def _convert_unstack(g: Graph, e: Equation, x: str, *, axis: int) -> list[str]:
    return [g.add_node("Gather", x, g.add_constant(n), axis=axis) for n in range(len(e.outvars))]


def _convert_stack(g: Graph, e: Equation, *inputs: str, axis: int) -> str:
    unsqueezed = (g.add_node("Unsqueeze", x, g.add_constant([axis])) for x in inputs)
    return g.add_node("Concat", *unsqueezed, axis=axis)


def _convert_pad(g: Graph, e: Equation, x: str, value: str, *, padding_config: Any) -> str:
    before, after, interior = zip(*padding_config, strict=True)
    if any(interior):
        raise UnsupportedOperationError("interior padding")
    return g.add_node("Pad", x, g.add_constant(before + after), value) if any(before + after) else x


def _convert_dot(g: Graph, e: Equation, a: str, b: str, *, dimension_numbers: Any, **_: Any) -> str:
    """Converts to a batched MatMul."""

    def to_matrices(x: str, operand: int) -> str:
        shape = _get_input_shape(e, operand)
        summed, stacked = (list(axes[operand]) for axes in dimension_numbers)
        free = [axis for axis in range(len(shape)) if axis not in summed + stacked]
        rows, columns = (summed, free) if operand else (free, summed)
        x = g.transpose(x, stacked + rows + columns)
        if len(rows) == len(columns) == 1:
            return x
        groups = [*([axis] for axis in stacked), rows, columns]
        return g.reshape(x, [math.prod(shape[axis] for axis in group) for group in groups])

    return _convert_reshape(g, e, g.add_node("MatMul", to_matrices(a, 0), to_matrices(b, 1)))


def _convert_convolution(g: Graph, e: Equation, x: str, kernel: str, **p: Any) -> str:
    if set(p["lhs_dilation"]) != {1} or p["batch_group_count"] != 1:
        raise UnsupportedOperationError("a transposed convolution")
    x_axes, kernel_axes, result_axes = p["dimension_numbers"]
    x, kernel = g.transpose(x, x_axes), g.transpose(kernel, kernel_axes)
    attributes = {"strides": p["window_strides"], "pads": _flatten_padding(p["padding"])}
    attributes |= {"dilations": p["rhs_dilation"], "group": p["feature_group_count"]}
    y = g.add_node("Conv", x, kernel, **attributes)
    return g.transpose(y, np.argsort(result_axes).tolist())


def _convert_pooling(g: Graph, e: Equation, x: str, **p: Any) -> str:
    """Converts Flax's NHWC pooling."""
    window, strides, padding = p["window_dimensions"], p["window_strides"], p["padding"]
    unit_sizes = {*p["base_dilation"], *p["window_dilation"], *window[::3], *strides[::3]}
    if len(window) != 4 or unit_sizes != {1}:
        raise UnsupportedOperationError("pooling that is not over an image's rows and columns")
    x = g.transpose(x, (0, 3, 1, 2))
    pads = _flatten_padding(padding[1:3])
    attributes = {"kernel_shape": window[1:3], "strides": strides[1:3], "pads": pads}
    if e.primitive.name == "reduce_window_max":
        return g.transpose(g.add_node("MaxPool", x, **attributes), (0, 2, 3, 1))
    means = g.add_node("AveragePool", x, count_include_pad=1, **attributes)
    sums = g.add_node("Mul", means, g.add_constant(math.prod(window), _get_output_aval(e).dtype))
    return g.transpose(sums, (0, 2, 3, 1))


def _slice_axis(
    g: Graph, e: Equation, x: str, axis: int, start: int, end: int, step: int = 1
) -> str:
    if _is_batch_dim(_get_input_shape(e)[axis]):
        raise UnsupportedOperationError("slicing the batch dimension")
    return g.add_node("Slice", x, *(g.add_constant([n]) for n in (start, end, axis, step)))


def _flatten_padding(padding: Any) -> list[int]:
    """Returns all start paddings, then all end paddings."""
    return [int(edge) for side in zip(*padding, strict=True) for edge in side]


def _get_input_shape(e: Equation, n: int = 0) -> tuple[int, ...]:
    return tuple(e.invars[n].aval.shape)


def _get_output_aval(e: Equation) -> Any:
    return e.outvars[0].aval


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _convert_elementwise),
    **dict.fromkeys(REDUCTIONS, _convert_reduction),
    "broadcast_in_dim": _convert_broadcast,
    "concatenate": lambda g, e, *inputs, dimension: g.add_node("Concat", *inputs, axis=dimension),
    "conv_general_dilated": _convert_convolution,
    "convert_element_type": _convert_cast,
    "dot_general": _convert_dot,
    "erfc": _convert_erfc,
    "integer_pow": _convert_integer_pow,
    "is_finite": _convert_is_finite,
    "ne": lambda g, e, a, b, **_: g.add_node("Not", g.add_node("Equal", a, b)),
    "pad": _convert_pad,
    "reduce_window_max": _convert_pooling,
    "reduce_window_sum": _convert_pooling,
    "reshape": _convert_reshape,
    "rsqrt": lambda g, e, x, **_: g.add_node("Reciprocal", g.add_node("Sqrt", x)),
    "select_n": _convert_select,
    "slice": _convert_slice,
    "split": _convert_split,
    "square": lambda g, e, x, **_: g.add_node("Mul", x, x),
    "squeeze": lambda g, e, x, **_: _convert_reshape(g, e, x),
    "stack": _convert_stack,
    "transpose": lambda g, e, x, permutation: g.transpose(x, permutation),
    "unstack": _convert_unstack,
}


# Primitives that only call a jaxpr, and the parameter that holds it.
CALL_PRIMITIVES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def to_onnx(
    function: Callable[[jax.Array], Any],
    sample: jax.ShapeDtypeStruct,
    names: Sequence[str],
    layers: Mapping[str, Rule] = {},
) -> bytes:
    """Returns a serialized ONNX model with a dynamic batch dimension.

    Args:
        function: Maps a batch of N samples to an array of N rows, or to a tuple of those.
        sample: The shape and dtype of one input, without the batch dimension.
        names: The names of the model's input, and then of its outputs.
        layers: Rules that convert a whole jitted function, by its name.

    Raises:
        UnsupportedOperationError: If `function` contains an operation that has no rule.
    """
    traced: Any = jax.make_jaxpr(function)(sample.update(shape=(TRACED_BATCH_SIZE, *sample.shape)))
    graph = Graph(names[0])
    for value, name in zip(
        _convert_jaxpr(graph, traced, names[:1], layers), names[1:], strict=True
    ):
        graph.add_node("Identity", value, name=name)
    ends = graph.model.graph.input, *[graph.model.graph.output] * len(names[1:])
    for end, name, x in zip(ends, names, [*traced.in_avals, *traced.out_avals], strict=True):
        shape = ["N", *x.shape[1:]]
        end.append(helper.make_tensor_value_info(name, _get_element_type(x.dtype), shape))
    return bytes(graph.model.SerializeToString())


def _convert_jaxpr(
    graph: Graph, traced: Any, inputs: Sequence[str], layers: Mapping[str, Rule]
) -> list[str]:
    jaxpr = traced.jaxpr
    names = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, traced.consts, strict=True):
        names[variable] = graph.add_constant(value, variable.aval.dtype)

    def get_value_name(x: Any) -> str:
        dtype = x.aval.dtype
        return graph.add_constant(x.val, dtype) if isinstance(x, Literal) else names[x]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive.name, [get_value_name(x) for x in equation.invars]
        results: Any
        if primitive == "jit" and equation.params["name"] in layers:
            results = layers[equation.params["name"]](graph, equation, *operands)
        elif primitive in CALL_PRIMITIVES:
            callee = equation.params[CALL_PRIMITIVES[primitive]]
            results = _convert_jaxpr(graph, callee, operands, layers)
        elif primitive in RULES:
            results = RULES[primitive](graph, equation, *operands, **equation.params)
        else:
            raise UnsupportedOperationError(f"JAX's {primitive}")
        results = [results] if isinstance(results, str) else results
        names.update(zip(equation.outvars, results, strict=True))
    return [get_value_name(x) for x in jaxpr.outvars]
