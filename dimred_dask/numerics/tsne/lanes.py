"""SIMD steps of the layout, written as LLVM because Numba vectorises neither gathers nor taps."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from scipy.special import comb, factorial

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.compiled import LANES, Code, intrinsic

TAPS = 6  # mesh nodes along each axis that a point touches: a quintic B-spline
FLOATS = ir.VectorType(ir.FloatType(), LANES)
CONTRACT = ["contract"]


def _spline_table() -> Array:
    """[power, tap]: a tap's weight as a polynomial in the point's offset from node TAPS/2 - 1."""
    table, degree = np.zeros((TAPS, LANES)), TAPS - 1
    for tap in range(TAPS):
        for knot in range(TAPS - tap):
            powers = np.arange(TAPS)
            terms = comb(degree, powers) * float(degree - tap - knot) ** (degree - powers)
            table[:, tap] += (-1) ** knot * comb(TAPS, knot) * terms / factorial(degree)
    return table


SPLINE = _spline_table()
SLOPE = SPLINE[1:] * np.arange(1, TAPS)[:, None]


class _Floats(Code):
    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        product = self.builder.fmul(left, right, flags=CONTRACT)
        return self.builder.fadd(product, addend, flags=CONTRACT)

    def polynomial(self, table: Array, position: int) -> Any:
        at = self.spread(self.value(position, numba.float32), LANES)
        total = FLOATS(table[-1].tolist())
        for row in table[-2::-1]:
            total = self.multiply_add(total, at, FLOATS(row.tolist()))
        return total

    def lane(self, vector: Any, lane: int) -> Any:
        return self.pick(vector, vector, [lane] * LANES)

    def pick(self, left: Any, right: Any, lanes: Any) -> Any:
        order = ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(left, right, order)

    def total(self, vector: Any) -> Any:
        for half in (4, 2, 1):
            parts = (self.pick(vector, vector, range(at, at + half)) for at in (0, half))
            vector = self.builder.fadd(*parts)
        return self.builder.extract_element(vector, cgutils.int32_t(0))

    def load_as(self, kind: Any, position: int, offset: Any) -> Any:
        pointer = self.builder.bitcast(self.address(position, offset), kind.as_pointer())
        return self.builder.load(pointer, align=2)

    def results(self, values: list[Any]) -> Any:
        kind = numba.types.UniTuple(numba.float32, len(values))
        return self.context.make_tuple(self.builder, kind, values)

    def taps_row(self, tap: int) -> tuple[Any, Any]:
        """For the arguments (mesh, row, column): a tap's row, and a pointer to its nodes."""
        row = self.builder.add(self.value(1), cgutils.intp_t(tap))
        offset = self.builder.add(self.builder.mul(row, self.width(0)), self.value(2))
        return row, self.builder.bitcast(self.address(0, offset), FLOATS.as_pointer())


def _pull(pairs: int) -> Any:
    """For positions of `pairs` pairs of coordinates, each pair fetched by one 8-byte load."""

    def typed(
        _: Any, positions: Any, row: Any, columns: Any, weights: Any, start: Any, stop: Any
    ) -> Any:
        def generate(*call: Any) -> Any:
            code = _Floats(*call)
            builder, index = code.builder, cgutils.intp_t
            first = builder.mul(code.value(1), index(2 * pairs))
            own = [
                code.spread(code.item(0, builder.add(first, index(axis)), numba.float32), LANES)
                for axis in range(2 * pairs)
            ]
            sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in own]
            steps = cgutils.for_range_slice(builder, code.value(4), code.value(5), index(LANES))
            with steps as (entry, _):
                others = [
                    builder.mul(
                        code.item(2, builder.add(entry, index(lane)), numba.intp), index(2 * pairs)
                    )
                    for lane in range(LANES)
                ]
                gaps = []
                for pair in range(pairs):
                    halves = []
                    # In this order, one shuffle within 128-bit halves parts x from y.
                    for lanes in ((0, 1, 4, 5), (2, 3, 6, 7)):
                        half = ir.VectorType(ir.DoubleType(), 4)(ir.Undefined)
                        for place, lane in enumerate(lanes):
                            at = builder.add(others[lane], index(2 * pair))
                            both = code.load_as(ir.DoubleType(), 0, at)
                            half = builder.insert_element(half, both, cgutils.int32_t(place))
                        halves.append(builder.bitcast(half, FLOATS))
                    for axis in (0, 1):
                        theirs = code.pick(
                            halves[0], halves[1], [axis + at for at in (0, 2, 8, 10, 4, 6, 12, 14)]
                        )
                        gaps.append(builder.fsub(theirs, own[2 * pair + axis]))
                denominator = FLOATS([1.0] * LANES)
                for gap in gaps:
                    denominator = code.multiply_add(gap, gap, denominator)
                words = ir.VectorType(cgutils.int32_t, LANES)
                upper = builder.zext(
                    code.load_as(ir.VectorType(ir.IntType(16), LANES), 3, entry), words
                )
                weight = builder.bitcast(builder.shl(upper, words([16] * LANES)), FLOATS)
                strength = builder.fdiv(weight, denominator)
                for gap, total in zip(gaps, sums, strict=True):
                    builder.store(code.multiply_add(strength, gap, builder.load(total)), total)
            return code.results([code.total(builder.load(total)) for total in sums])

        result = numba.types.UniTuple(numba.float32, 2 * pairs)
        return result(positions, row, columns, weights, start, stop), generate

    return intrinsic(typed)


# The sum of weight x (other - own) / (1 + distance²) over a row's edges from `start` to `stop`.
pull_in_plane, pull_in_space = _pull(1), _pull(2)


@intrinsic
def add_charge(
    _: Any, mesh: Any, row: Any, column: Any, down: Any, across: Any, start: Any, stop: Any
) -> Any:
    """Share a unit charge among the nodes from mesh[row, column], in rows `start` to `stop`."""

    def generate(*call: Any) -> Any:
        code = _Floats(*call)
        builder = code.builder
        rows, columns = code.polynomial(SPLINE, 3), code.polynomial(SPLINE, 4)
        for tap in range(TAPS):
            at, nodes = code.taps_row(tap)
            is_ours = builder.and_(
                builder.icmp_signed(">=", at, code.value(5)),
                builder.icmp_signed("<", at, code.value(6)),
            )
            with builder.if_then(is_ours, likely=True):
                total = code.multiply_add(
                    code.lane(rows, tap), columns, builder.load(nodes, align=4)
                )
                builder.store(total, nodes, align=4)
        return code.context.get_dummy_value()

    return numba.void(mesh, row, column, down, across, start, stop), generate


@intrinsic
def field_at(_: Any, mesh: Any, row: Any, column: Any, down: Any, across: Any) -> Any:
    """The spline through the nodes from mesh[row, column]: its value, and its slope both ways."""

    def generate(*call: Any) -> Any:
        code = _Floats(*call)
        rows, row_slopes = code.polynomial(SPLINE, 3), code.polynomial(SLOPE, 3)
        values = slopes = FLOATS(None)
        for tap in range(TAPS):
            nodes = code.builder.load(code.taps_row(tap)[1], align=4)
            values = code.multiply_add(code.lane(rows, tap), nodes, values)
            slopes = code.multiply_add(code.lane(row_slopes, tap), nodes, slopes)
        columns, column_slopes = code.polynomial(SPLINE, 4), code.polynomial(SLOPE, 4)
        factors = ((values, columns), (slopes, columns), (values, column_slopes))
        return code.results([code.total(code.builder.fmul(*pair)) for pair in factors])

    return numba.types.UniTuple(numba.float32, 3)(mesh, row, column, down, across), generate
