"""What the Numba kernels share. Numba is slow to load: import this only where one will run."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

_njit: Any = numba.njit
# Without the GIL, so that a worker keeps answering its scheduler while a kernel runs.
kernel = _njit(nogil=True, cache=True, fastmath={"contract"})
# May reorder sums, which lets them use SIMD.
summing_kernel = _njit(nogil=True, cache=True, fastmath={"contract", "reassoc"}, _nrt=False)
# These allocate nothing, so they need none of the reference counts that dominate short calls.
lean_kernel = _njit(nogil=True, cache=True, fastmath={"contract"}, error_model="numpy", _nrt=False)
inner_kernel = _njit(
    nogil=True, fastmath={"contract"}, error_model="numpy", _nrt=False, forceinline=True
)
intrinsic: Any = numba.extending.intrinsic
LANES = 8


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading array[index] into the cache. An index past the end is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(start, [arguments[1]]), cgutils.voidptr_t)
        flag = cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, flag(0), flag(3), flag(1)])  # read, keep, data
        return context.get_dummy_value()

    return numba.void(array, index), generate


@intrinsic
def add_scaled(_: Any, target: Any, row: Any, source: Any, source_row: Any, factor: Any) -> Any:
    """target[row] += factor * source[source_row], for C-ordered matrices of one type whose width
    is a multiple of LANES. On such short rows Numba's own loop spends its time on the ends."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(context.get_value_type(target.dtype), LANES)
        into, steps = _vectors(context, builder, signature, arguments, 0, vector)
        values, _ = _vectors(context, builder, signature, arguments, 2, vector)
        scalar = context.cast(builder, arguments[4], factor, target.dtype)
        single = builder.insert_element(vector(None), scalar, cgutils.int32_t(0))
        factors = builder.shuffle_vector(
            single, single, ir.VectorType(cgutils.int32_t, LANES)(None)
        )
        with cgutils.for_range(builder, steps) as loop:
            place = builder.gep(into, [loop.index])
            part = builder.load(builder.gep(values, [loop.index]), align=4)
            product = builder.fmul(factors, part, flags=["contract"])
            total = builder.fadd(builder.load(place, align=4), product, flags=["contract"])
            builder.store(total, place, align=4)
        return context.get_dummy_value()

    if target.dtype != source.dtype or target.layout != "C" or source.layout != "C":
        return None
    return numba.void(target, row, source, source_row, factor), generate


def _vectors(
    context: Any, builder: Any, signature: Any, arguments: Any, position: int, vector: Any
) -> tuple[Any, Any]:
    """A matrix argument's row, named by the next argument, as a pointer to vectors and a count."""
    matrix = context.make_array(signature.args[position])(context, builder, arguments[position])
    row = context.cast(builder, arguments[position + 1], signature.args[position + 1], numba.intp)
    width = builder.extract_value(matrix.shape, 1)
    start = builder.gep(matrix.data, [builder.mul(row, width)])
    return builder.bitcast(start, vector.as_pointer()), builder.udiv(width, width.type(LANES))


def _reinterpreting(source: Any, target: Any) -> Any:
    def typed(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typed)


float_bits = _reinterpreting(numba.float32, numba.uint32)
with_bits = _reinterpreting(numba.uint32, numba.float32)
