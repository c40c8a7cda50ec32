"""A SIMD type for kernels: 16 float32 values, called lanes, on which arithmetic is elementwise.

Numba does not vectorize loops as short as 16. LLVM maps this type to the registers of any CPU.
A scalar operand is broadcast to all lanes.
"""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

LANE_COUNT = 16
MAX_EXPONENT = 60.0

type Lanes = float
"""In annotations, since the same operators apply."""

_FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INTEGERS = ir.VectorType(ir.IntType(32), LANE_COUNT)
_MANTISSA_BITS = 23
_intrinsic: Callable[[Any], Callable[..., Any]] = intrinsic  # callers omit the first parameter


class _LanesType(types.Type):
    pass


_LANES = _LanesType("Lanes")
register_model(_LanesType)(partial(models.PrimitiveModel, be_type=_FLOATS))


def broadcast(value: float) -> Lanes:
    return value


def select_greater(left: Lanes, right: Lanes, if_greater: Lanes, otherwise: Lanes) -> Lanes:
    return if_greater if left > right else otherwise


def compute_sqrt(values: Lanes) -> Lanes:
    return math.sqrt(values)


def compute_exp(values: Lanes) -> Lanes:
    """exp(`values`), with the argument clipped to +-MAX_EXPONENT."""
    return math.exp(min(max(values, -MAX_EXPONENT), MAX_EXPONENT))


@_intrinsic
def load_lanes(_: Any, array: Any, offset: Any) -> Any:
    """The lanes from the flat index `offset` of a contiguous float32 array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments), align=4)

    return (_LANES(array, types.intp), emit) if _is_float_buffer(array) else None


@_intrinsic
def store_lanes(_: Any, array: Any, offset: Any, values: Any) -> Any:
    """The inverse of `load_lanes`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_pointer(context, builder, signature, arguments), align=4)

    return (types.void(array, types.intp, _LANES), emit) if _is_float_buffer(array) else None


def _is_float_buffer(array: Any) -> bool:
    return bool(array.dtype == types.float32 and array.layout == "C")


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _FLOATS.as_pointer())


def _emit_select(builder: Any, left: Any, right: Any, if_greater: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), if_greater, otherwise)


def _emit_call(builder: Any, name: str, values: Any) -> Any:
    signature = ir.FunctionType(_FLOATS, [_FLOATS])
    function = builder.module.declare_intrinsic(f"llvm.{name}.v{LANE_COUNT}f32", fnty=signature)
    return builder.call(function, [values])


def _emit_exp(builder: Any, values: Any) -> Any:
    """2^n exp(r), with n = round(x / log 2), r = x - n log 2, and a Taylor series for exp(r)."""
    low, high = _FLOATS(-MAX_EXPONENT), _FLOATS(MAX_EXPONENT)
    values = _emit_select(builder, values, low, values, low)
    values = _emit_select(builder, values, high, high, values)
    powers = _emit_call(builder, "rint", builder.fmul(values, _FLOATS(1 / math.log(2))))
    remainders = builder.fsub(values, builder.fmul(powers, _FLOATS(math.log(2))))
    series = _FLOATS(1 / math.factorial(6))
    for order in reversed(range(6)):
        series = builder.fadd(builder.fmul(series, remainders), _FLOATS(1 / math.factorial(order)))
    exponents = builder.shl(builder.fptosi(powers, _INTEGERS), _INTEGERS(_MANTISSA_BITS))
    return builder.bitcast(builder.add(builder.bitcast(series, _INTEGERS), exponents), _FLOATS)


def _convert_to_lanes(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == _LANES:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(_FLOATS(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(0))


def _register_operation(function: Any, arity: int, emit: Callable[..., Any]) -> None:
    """Compile `function` with `emit` if any argument is lanes, or if it has only one."""

    def infer(_: Any, arguments: Any, keywords: Any) -> Any:
        return _LANES(*arguments) if _LANES in arguments or arity == 1 else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_convert_to_lanes(context, builder, *pair) for pair in pairs))

    template = type("LanesTemplate", (AbstractTemplate,), {"generic": infer})
    infer_global(function)(template)  # type: ignore[no-untyped-call]
    for argument_types in itertools.product((_LanesType, types.Number), repeat=arity):
        if _LanesType in argument_types or arity == 1:
            lower_builtin(function, *argument_types)(lower)  # type: ignore[no-untyped-call]


for _operator, _emit in (
    (operator.add, ir.IRBuilder.fadd),
    (operator.iadd, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
):
    _register_operation(_operator, 2, _emit)
_register_operation(broadcast, 1, lambda _, values: values)
_register_operation(select_greater, 4, _emit_select)
_register_operation(compute_sqrt, 1, lambda builder, values: _emit_call(builder, "sqrt", values))
_register_operation(compute_exp, 1, _emit_exp)
