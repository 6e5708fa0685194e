"""SIMD steps on a panel: the coordinates of 64 rows, stored axis by axis.

Sums for all 64 rows stay in registers, so a panel in the first cache is scanned at the
processor's peak. Distances come from differences, so nothing cancels.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from dimred_dask.numerics.compiled import Code, intrinsic

WIDTH = 64
REGISTER_BITS = 2048  # eight AVX2 registers; float64 panels are summed in two halves


class _Code(Code):
    """For an intrinsic whose first argument has the panel's type."""

    def __init__(self, *call: Any) -> None:
        super().__init__(*call)
        scalar = self.types[0].dtype
        self.lanes = REGISTER_BITS // scalar.bitwidth
        self.vector = ir.VectorType(self.context.get_value_type(scalar), self.lanes)

    def lanes_at(self, position: int, row: Any, lane: int) -> Any:
        """A pointer to a vector that starts at array[row, lane], for rows of WIDTH values."""
        offset = self.builder.add(self.builder.mul(row, row.type(WIDTH)), row.type(lane))
        return self.builder.bitcast(self.address(position, offset), self.vector.as_pointer())

    def load(self, position: int, row: Any, lane: int) -> Any:
        return self.builder.load(self.lanes_at(position, row, lane), align=4)

    def sum_products(self, first: Any, count: Any, factors: Callable[[Any], Any]) -> Any:
        """`first` plus the products of `factors(step)` over `count` steps."""
        total = cgutils.alloca_once_value(self.builder, first)
        with cgutils.for_range(self.builder, count) as loop:
            product = self.builder.fmul(*factors(loop.index), flags=["contract"])
            self.builder.store(
                self.builder.fadd(self.builder.load(total), product, flags=["contract"]), total
            )
        return self.builder.load(total)

    def mask(self, sides: Callable[[int], tuple[Any, Any]]) -> Any:
        """A bit for each lane in which the left side is at most the right. NaN gives 0."""
        bits = ir.IntType(WIDTH)(0)
        for lane in range(0, WIDTH, self.lanes):
            flags = self.builder.fcmp_ordered("<=", *sides(lane))
            part = self.builder.zext(self.builder.bitcast(flags, ir.IntType(self.lanes)), bits.type)
            bits = self.builder.or_(bits, self.builder.shl(part, bits.type(lane)))
        return bits


@intrinsic
def add_squares(
    _: Any,
    sums: Any,
    row: Any,
    fresh: Any,
    panels: Any,
    first_axis: Any,
    axes: Any,
    points: Any,
    offset: Any,
    stride: Any,
    limit: Any,
) -> Any:
    """Add to sums[row], or to 0 if `fresh`, the squared gaps along `axes` axes between a panel's
    rows and one point. Returns a bit for each row whose sum is at most `limit`.

    `first_axis` counts over all panels. The point is points.flat[offset::stride].
    """

    def generate(*call: Any) -> Any:
        code = _Code(*call)
        builder, scalar = code.builder, sums.dtype

        def sides(lane: int) -> tuple[Any, Any]:
            def gaps(step: Any) -> tuple[Any, Any]:
                place = builder.add(code.value(7), builder.mul(step, code.value(8)))
                point = code.spread(code.item(6, place, scalar), code.lanes)
                gap = builder.fsub(point, code.load(3, builder.add(code.value(4), step), lane))
                return gap, gap

            target = code.lanes_at(0, code.value(1), lane)
            first = builder.select(
                code.value(2, numba.boolean), code.vector(None), builder.load(target, align=4)
            )
            total = code.sum_products(first, code.value(5), gaps)
            builder.store(total, target, align=4)
            return total, code.spread(code.value(9, scalar), code.lanes)

        return code.mask(sides)

    arguments = (sums, row, fresh, panels, first_axis, axes, points, offset, stride, limit)
    return (numba.uint64(*arguments), generate) if sums.dtype == panels.dtype else None


@intrinsic
def sparse_products(
    _: Any, products: Any, tile: Any, slots: Any, values: Any, indices: Any, start: Any, stop: Any
) -> Any:
    """products = the sum of values[entry] * tile[slots[indices[entry]]] from `start` to `stop`."""

    def generate(*call: Any) -> Any:
        code = _Code(*call)
        builder = code.builder
        for lane in range(0, WIDTH, code.lanes):

            def factors(step: Any, lane: int = lane) -> tuple[Any, Any]:
                entry = builder.add(code.value(5), step)
                slot = code.item(2, code.item(4, entry, numba.intp), numba.intp)
                value = code.spread(code.item(3, entry, products.dtype), code.lanes)
                return value, code.load(1, slot, lane)

            count = builder.sub(code.value(6), code.value(5))
            total = code.sum_products(code.vector(None), count, factors)
            builder.store(total, code.lanes_at(0, count.type(0), lane), align=4)
        return code.context.get_dummy_value()

    arguments = (products, tile, slots, values, indices, start, stop)
    return (numba.void(*arguments), generate) if products.dtype == tile.dtype else None


@intrinsic
def at_most(_: Any, values: Any, row: Any, limits: Any, limit_row: Any) -> Any:
    """A bit for each lane in which values[row] <= limits[limit_row]."""

    def generate(*call: Any) -> Any:
        code = _Code(*call)
        return code.mask(
            lambda at: (code.load(0, code.value(1), at), code.load(2, code.value(3), at))
        )

    signature = numba.uint64(values, row, limits, limit_row)
    return (signature, generate) if values.dtype == limits.dtype else None


@intrinsic
def pop_bit(_: Any, mask: Any) -> Any:
    """The lowest set bit's position, and the mask without it."""
    result = numba.types.Tuple((numba.int64, numba.uint64))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        (bits,) = arguments
        rest = builder.and_(bits, builder.sub(bits, bits.type(1)))
        return context.make_tuple(builder, result, [builder.cttz(bits, cgutils.true_bit), rest])

    return result(numba.uint64), generate
