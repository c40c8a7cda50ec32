"""The inner loop of small matrix products, in LLVM's vector types.

Numba vectorizes only long loops, and a call to BLAS costs more than a product of 12 columns.
"""

from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_FLAGS = ("contract",)
_cgutils: Any = cgutils  # which has no annotations
_INT32 = ir.IntType(32)


def _type_combine_rows(
    _: Any,
    target: Any,
    left: Any,
    right: Any,
    row: Any,
    start: Any,
    stop: Any,
    vector_count: Any,
    lane_count: Any,
    count: Any,
    scale: Any,
    target_scale: Any,
) -> Any:
    """In a kernel, for the columns c from `start` to `stop`:

        total = left[row, :count] @ right[:count, c]
        target[row, c] = target_scale * target[row, c] + scale * total

    All are float64 matrices, and the rows of `target` and `right` are contiguous. No index is
    checked. With a `target_scale` of 0, `target` need not be initialized.

    `vector_count` vectors of `lane_count` columns, both literals, must cover the columns, and one
    must fit. Vectors that would pass `stop` overlap earlier ones, and store the same values.
    """
    if not all(isinstance(size, types.IntegerLiteral) for size in (vector_count, lane_count)):
        return None
    lanes = lane_count.literal_value
    vector = ir.VectorType(ir.DoubleType(), lanes)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row, start, stop, _, _, count, scale, target_scale = arguments[3:]
        last = builder.sub(stop, stop.type(lanes))
        firsts = [
            builder.add(start, start.type(index * lanes))
            for index in range(vector_count.literal_value)
        ]
        firsts = [
            builder.select(builder.icmp_signed("<", first, last), first, last) for first in firsts
        ]
        totals = [_cgutils.alloca_once_value(builder, vector(None)) for _ in firsts]

        def get_pointer(position: int, *indices: Any) -> Any:
            array_type = signature.args[position]
            array = context.make_array(array_type)(context, builder, arguments[position])
            return _cgutils.get_item_pointer(context, builder, array_type, array, indices)

        def split_row(position: int, index: Any) -> list[Any]:
            pointer = get_pointer(position, index, start.type(0))
            return [
                builder.bitcast(builder.gep(pointer, [first]), vector.as_pointer())
                for first in firsts
            ]

        def multiply(scalar: Any, pointer: Any) -> Any:
            values = builder.load(pointer, align=8)
            first = builder.insert_element(values.type(None), scalar, _INT32(0))
            mask = ir.VectorType(_INT32, values.type.count)(None)
            return builder.fmul(builder.shuffle_vector(first, first, mask), values, flags=_FLAGS)

        def add_row(scalar: Any, sources: list[Any]) -> None:
            for total, source in zip(totals, sources, strict=True):
                term = multiply(scalar, source)
                builder.store(builder.fadd(builder.load(total), term, flags=_FLAGS), total)

        with _cgutils.for_range(builder, count) as loop:
            weight = builder.load(get_pointer(1, row, loop.index))
            add_row(weight, split_row(2, loop.index))
        for total in totals:
            builder.store(multiply(scale, total), total)
        outputs = split_row(0, row)
        with builder.if_then(builder.fcmp_unordered("!=", target_scale, ir.DoubleType()(0))):
            add_row(target_scale, outputs)
        for total, output in zip(totals, outputs, strict=True):
            builder.store(builder.load(total), output, align=8)

    index, real = types.intp, types.float64
    columns = index, index, vector_count, lane_count
    return types.none(target, left, right, index, *columns, index, real, real), generate


combine_rows: Any = intrinsic(prefer_literal=True)(_type_combine_rows)
