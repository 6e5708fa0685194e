"""What the Numba kernels share. Numba is slow to load: import this only where one will run."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, registry

# Wrappers that nobody calls would take a third of the time to compile.
_njit: Any = partial(numba.njit, no_cfunc_wrapper=True)


def _cached(**options: Any) -> Callable[[Any], Any]:
    """Numba refuses to cache where both the install and the home folder are read-only."""

    def decorate(function: Any) -> Any:
        with suppress(RuntimeError):
            return _njit(cache=True, **options)(function)
        config: Any = numba.config
        chosen = config.CACHE_DIR
        try:
            config.CACHE_DIR = str(_private_cache())
            return _njit(cache=True, **options)(function)
        except (OSError, RuntimeError):
            return _njit(**options)(function)
        finally:
            config.CACHE_DIR = chosen

    return decorate


def _private_cache() -> Path:
    """Whoever can write to a cache can run code as those who load it."""
    folder = Path(tempfile.gettempdir()) / f"dimred-kernels-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(folder)
    return folder


# Without the GIL, so that a worker keeps answering its scheduler while a kernel runs.
kernel = _cached(nogil=True, fastmath={"contract"})
# May reorder sums, which lets them use SIMD.
summing_kernel = _cached(
    nogil=True, fastmath={"contract", "reassoc"}, error_model="numpy", _nrt=False
)
# These allocate nothing, so they need none of the reference counts that dominate short calls.
lean_kernel = _cached(nogil=True, fastmath={"contract"}, error_model="numpy", _nrt=False)
# Only other kernels can call it.
inner_kernel = _njit(
    fastmath={"contract"},
    error_model="numpy",
    _nrt=False,
    forceinline=True,
    no_cpython_wrapper=True,
)
# For a helper that returns a view, which must count references just as its caller does.
inlined = _njit(inline="always")
intrinsic: Any = numba.extending.intrinsic
LANES = 8


def processor_features() -> list[str]:
    """Those that Numba compiles for, such as +avx2."""
    return registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")


class Code:
    """Writes the LLVM for one call of an intrinsic. Arguments are named by their position."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context, self.builder = context, builder
        self.types, self.arguments = signature.args, arguments

    def value(self, position: int, kind: Any = numba.intp) -> Any:
        return self.context.cast(self.builder, self.arguments[position], self.types[position], kind)

    def address(self, position: int, offset: Any) -> Any:
        return self.builder.gep(self._array(position).data, [offset])

    def width(self, position: int) -> Any:
        return self.builder.extract_value(self._array(position).shape, 1)

    def item(self, position: int, offset: Any, kind: Any) -> Any:
        value = self.builder.load(self.address(position, offset))
        return self.context.cast(self.builder, value, self.types[position].dtype, kind)

    def spread(self, scalar: Any, lanes: int) -> Any:
        empty = ir.VectorType(scalar.type, lanes)(None)
        single = self.builder.insert_element(empty, scalar, cgutils.int32_t(0))
        zeros = ir.VectorType(cgutils.int32_t, lanes)(None)
        return self.builder.shuffle_vector(single, single, zeros)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def _array(self, position: int) -> Any:
        array = self.context.make_array(self.types[position])
        return array(self.context, self.builder, self.arguments[position])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading array[index] into the cache. An index past the end is harmless."""

    def generate(*call: Any) -> Any:
        code = Code(*call)
        address = code.builder.bitcast(code.address(0, code.value(1)), cgutils.voidptr_t)
        flags = map(cgutils.int32_t, (0, 3, 1))  # read, keep, data
        code.call("llvm.prefetch.p0", ir.VoidType(), address, *flags)
        return code.context.get_dummy_value()

    return numba.void(array, index), generate


@intrinsic
def add_scaled(_: Any, target: Any, row: Any, source: Any, source_row: Any, factor: Any) -> Any:
    """target[row] += factor * source[source_row], for C-ordered matrices of one type whose width
    is a multiple of LANES. On such short rows Numba's own loop spends its time on the ends."""

    def generate(*call: Any) -> Any:
        code = Code(*call)
        builder, width = code.builder, code.width(0)
        factors = code.spread(code.value(4, target.dtype), LANES)
        into, values = (
            builder.bitcast(
                code.address(matrix, builder.mul(code.value(matrix + 1), code.width(matrix))),
                factors.type.as_pointer(),
            )
            for matrix in (0, 2)
        )
        steps = builder.udiv(width, width.type(LANES))
        with cgutils.for_range(builder, steps) as loop:
            place = builder.gep(into, [loop.index])
            part = builder.load(builder.gep(values, [loop.index]), align=4)
            product = builder.fmul(factors, part, flags=["contract"])
            total = builder.fadd(builder.load(place, align=4), product, flags=["contract"])
            builder.store(total, place, align=4)
        return code.context.get_dummy_value()

    if target.dtype != source.dtype or target.layout != "C" or source.layout != "C":
        return None
    return numba.void(target, row, source, source_row, factor), generate


def _reinterpreting(source: Any, target: Any) -> Any:
    def typed(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typed)


float_bits = _reinterpreting(numba.float32, numba.uint32)
with_bits = _reinterpreting(numba.uint32, numba.float32)
