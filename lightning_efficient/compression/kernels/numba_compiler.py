"""Compiling with Numba, and the instructions that it has no name for."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(**options: Any) -> Callable[[Function], Function]:
    """``numba.njit``, cached on disk where that is possible."""
    options |= {"nogil": True, "error_model": "numpy"}  # no check for zero on each division

    def compile_function(function: Function) -> Function:
        try:
            return cast(Function, numba.njit(cache=True, **options)(function))
        except RuntimeError:  # no writable folder for the cache
            return cast(Function, numba.njit(**options)(function))

    return compile_function


@intrinsic  # type: ignore[untyped-decorator]
def lowest_bit(context: Any, word: Any) -> Any:
    """The index of the lowest set bit of a uint64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(numba.boolean, False))

    return numba.int64(numba.uint64), emit


@intrinsic  # type: ignore[untyped-decorator]
def as_pointer(context: Any, address: Any) -> Any:
    """An integer address as what ``numba.carray`` takes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.int64), emit
