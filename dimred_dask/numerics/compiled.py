"""What the Numba kernels share. Numba is slow to load: import this only where one will run."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

# Without the GIL, so that a worker keeps answering its scheduler while a kernel runs.
kernel = numba.njit(nogil=True, cache=True, fastmath={"contract"})


@numba.extending.intrinsic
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
