"""SIMD steps on a panel: the coordinates of 64 rows, stored axis by axis.

Sums for all 64 rows stay in registers, so a panel in the first cache is scanned at the
processor's peak. Distances come from differences, so nothing cancels.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.compiled import Code, intrinsic, processor_features
from dimred_dask.numerics.neighbors import codes

WIDTH = 64
LINE_BYTES = 64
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
        scalar = self.context.get_value_type(self.types[position].dtype)
        pointer = ir.VectorType(scalar, self.lanes).as_pointer()
        return self.builder.bitcast(self.address(position, offset), pointer)

    def load(self, position: int, row: Any, lane: int) -> Any:
        return self.builder.load(self.lanes_at(position, row, lane), align=4)

    def as_floats(self, words: Any) -> Any:
        """From the bits of float32."""
        floats = self.builder.bitcast(words, ir.VectorType(ir.FloatType(), self.lanes))
        return floats if floats.type == self.vector else self.builder.fpext(floats, self.vector)

    def clipped(self, values: Any) -> Any:
        """At 0. NaN stays."""
        zeros = self.vector(None)
        return self.builder.select(self.builder.fcmp_ordered("<", values, zeros), zeros, values)

    def root(self, values: Any) -> Any:
        name = f"llvm.sqrt.v{self.lanes}{self.vector.element.intrinsic_name}"
        return self.call(name, self.vector, values)

    def by_registers(self, name: str, bits: int, taken: int, given: int, *vectors: Any) -> Any:
        """An x86 instruction on each register of vectors of words. It takes and gives integers of
        so many bits."""
        builder, words, parts = self.builder, bits // 32, []
        taking, giving = (ir.VectorType(ir.IntType(size), bits // size) for size in (taken, given))
        register = ir.VectorType(cgutils.int32_t, words)
        for start in range(0, self.lanes, words):
            own = register(list(range(start, start + words)))
            pieces = (builder.bitcast(builder.shuffle_vector(v, v, own), taking) for v in vectors)
            parts.append(builder.bitcast(self.call(f"llvm.x86.{name}", giving, *pieces), register))
        while len(parts) > 1:
            count = 2 * parts[0].type.count
            both = ir.VectorType(cgutils.int32_t, count)(list(range(count)))
            parts = [*parts[2:], builder.shuffle_vector(parts[0], parts[1], both)]
        return parts[0]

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
    doubt: Any,
) -> Any:
    """Add to sums[row], or to 0 if `fresh`, the squared gaps along `axes` axes between a panel's
    rows and one point. Returns a bit for each row whose sum is at most `limit`.

    `first_axis` counts over all panels. The point is points.flat[offset::stride]. Codes are taken
    a slab at a time, and their distance is shortened by the share `doubt` of their rounding errors.
    """

    def generate(*call: Any) -> Any:
        code = _Code(*call)

        def sides(lane: int) -> tuple[Any, Any]:
            earlier, is_fresh = code.load(0, code.value(1), lane), code.value(2, numba.boolean)
            first = code.builder.select(is_fresh, code.vector(None), earlier)
            total = (_add_coded if panels.dtype == numba.int32 else _add_plain)(code, first, lane)
            code.builder.store(total, code.lanes_at(0, code.value(1), lane), align=4)
            return total, code.spread(code.value(9, sums.dtype), code.lanes)

        return code.mask(sides)

    arguments = (sums, row, fresh, panels, first_axis, axes, points, offset, stride, limit, doubt)
    is_valid = panels.dtype in (sums.dtype, numba.int32)
    return (numba.uint64(*arguments), generate) if is_valid else None


def _along(code: _Code, step: Any, lane: int) -> tuple[Any, Any]:
    """The point's value and the panel's, on one of the axes of `add_squares`."""
    builder, scalar = code.builder, code.types[3].dtype
    place = builder.add(code.value(7), builder.mul(step, code.value(8)))
    point = code.spread(code.item(6, place, scalar), code.lanes)
    return point, code.load(3, builder.add(code.value(4), step), lane)


def _add_plain(code: _Code, first: Any, lane: int) -> Any:
    def gaps(step: Any) -> list[Any]:
        return [code.builder.fsub(*_along(code, step, lane))] * 2

    return code.sum_products(first, code.value(5), gaps)


def _add_coded(code: _Code, first: Any, lane: int) -> Any:
    builder, words = code.builder, code.builder.sub(code.value(5), cgutils.intp_t(codes.TERMS))
    # Two sums, so that neither waits for the instruction before it.
    zeros = ir.VectorType(cgutils.int32_t, code.lanes)(None)
    totals = [cgutils.alloca_once_value(builder, zeros) for _ in range(2)]
    with cgutils.for_range_slice(builder, words.type(0), words, words.type(2)) as (word, _):
        for ahead, total in enumerate(totals):
            pair = _along(code, builder.add(word, word.type(ahead)), lane)
            builder.store(_add_fours(code, builder.load(total), *pair), total)
    steps, squares, lifted, errors = (
        [code.as_floats(side) for side in _along(code, builder.add(words, words.type(term)), lane)]
        for term in range(codes.TERMS)
    )
    product = builder.sitofp(builder.add(*map(builder.load, totals)), code.vector)
    product = builder.fsub(product, lifted[1])
    product = builder.fmul(builder.fmul(product, steps[0]), steps[1])
    square = builder.fsub(builder.fadd(*squares), builder.fadd(product, product))
    doubt = code.spread(code.value(10, code.types[0].dtype), code.lanes)
    gap = builder.fsub(code.root(code.clipped(square)), builder.fmul(builder.fadd(*errors), doubt))
    return builder.fadd(first, builder.fmul(*[code.clipped(gap)] * 2))


def _add_fours(code: _Code, total: Any, ours: Any, theirs: Any) -> Any:
    """To each word of `total`, the four products of a word of ours, lifted, and one of theirs.
    LLVM does not find the instructions for that by itself."""
    builder, features = code.builder, processor_features()
    lift = ir.VectorType(cgutils.int8_t, 4 * code.lanes)([codes.LIFT] * (4 * code.lanes))
    ours = builder.bitcast(builder.add(builder.bitcast(ours, lift.type), lift), total.type)
    if "+avx512vnni" in features:
        return code.by_registers("avx512.vpdpbusd.512", 512, 32, 32, total, ours, theirs)
    if "+avx2" in features:
        twos = code.by_registers("avx2.pmadd.ub.sw", 256, 8, 16, ours, theirs)
        ones = code.spread(cgutils.int32_t(0x10001), code.lanes)
        return builder.add(total, code.by_registers("avx2.pmadd.wd", 256, 16, 32, twos, ones))
    last = code.spread(cgutils.int32_t(24), code.lanes)
    for byte in range(4):
        rise = code.spread(cgutils.int32_t(8 * byte), code.lanes)
        levels = (builder.ashr(builder.shl(side, rise), last) for side in (ours, theirs))
        total = builder.add(total, builder.mul(*levels))
    return total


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


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return numba.int64(numba.uint64), generate


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Empty, and starting at a cache line. A load that spans two lines takes twice as long."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    space = np.empty(size + LINE_BYTES, np.uint8)
    return space[-space.ctypes.data % LINE_BYTES :][:size].view(dtype).reshape(shape)
