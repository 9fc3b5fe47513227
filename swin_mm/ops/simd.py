"""Explicit vectors for numba kernels, which LLVM's loop vectoriser would not hold in registers.

Vectors take `+ - * /` with each other and with numbers. Nothing checks bounds.
"""

import operator
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

_VERSION = zlib.crc32(Path(__file__).read_bytes())
_INT = ir.IntType(32)
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}

intrinsic: Callable[[Callable], Callable] = extending.intrinsic  # callers omit the first argument


def inline(function: Callable) -> Callable:
    """A helper that is compiled into the kernels that call it."""
    options: Any = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(**options)(function)


def kernel(function: Callable) -> Callable:
    """Compile on the first call, without the GIL, and cache the result on disk."""
    function.__qualname__ += f"_{_VERSION:x}"  # the cache watches only the kernel's own file
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable folder for the cache, as in a read-only container
        return numba.njit(**_OPTIONS)(function)


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    value, zeros = context.cast(builder, value, kind, vector.dtype), context.get_value_type(vector)
    first = builder.insert_element(zeros(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, vector.lanes)(None))


def _address(context: Any, builder: Any, signature: Any, values: list) -> Any:
    """A pointer to `array[index]`, the first two arguments of an intrinsic."""
    array, index = signature.args[:2]
    indices = cgutils.unpack_tuple(builder, values[1])
    indices = [context.cast(builder, i, t, types.intp) for i, t in zip(indices, index, strict=True)]
    struct = context.make_array(array)(context, builder, values[0])
    return cgutils.get_item_pointer(context, builder, array, struct, indices)


def vectors_of(lanes: int) -> tuple[Callable, Callable]:
    """`load(array, index)`, which reads `lanes` values from there on, and `zeros(like_array)`."""

    @intrinsic
    def load(_: Any, array: Any, index: Any) -> tuple:
        def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
            pointer = context.get_value_type(signature.return_type).as_pointer()
            address = _address(context, builder, signature, values)
            return builder.load(builder.bitcast(address, pointer), align=4)

        return Vector(array.dtype, lanes)(array, index), generate

    @intrinsic
    def zeros(_: Any, like: Any) -> tuple:
        def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
            return context.get_value_type(signature.return_type)(None)

        return Vector(like.dtype, lanes)(like), generate

    return load, zeros


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> None:
        address = _address(context, builder, signature, values)
        builder.store(values[2], builder.bitcast(address, values[2].type.as_pointer()), align=4)

    return types.void(array, index, vector), generate


@intrinsic
def item(_: Any, array: Any, index: Any) -> tuple:
    """`array[index]` without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        return builder.load(_address(context, builder, signature, values))

    return array.dtype(array, index), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> tuple:
    """Start fetching the cache line of `array[index]`, which may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, values: list) -> None:
        address = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])  # to read, nearest cache, data

    return types.void(array, index), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> tuple:
    """The position of the lowest set bit of an integer that is not zero."""
    return bits(bits), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


def _lanewise(name: Any, build: Callable) -> None:
    """Let kernels call `name` on two or more vectors and numbers, as `build(builder, ...)`."""

    def first_vector(*kinds: Any) -> Vector | None:
        return next((kind for kind in kinds if isinstance(kind, Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        pairs, vector = zip(values, signature.args, strict=True), signature.return_type
        return build(builder, *(_as_vector(context, builder, *pair, vector) for pair in pairs))

    type_callable(name)(lambda _: lambda a, b, c=None, d=None: first_vector(a, b, c, d))
    for kinds in ((Vector, types.Any), (types.Number, Vector)):
        lower_builtin(name, *kinds, types.VarArg(types.Any))(generate)


def if_less(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b, and `otherwise` in the rest, NaN's included."""
    return then if a < b else otherwise


def _arithmetic(instruction: str) -> Callable:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


_lanewise(if_less, lambda ops, a, b, c, d: ops.select(ops.fcmp_ordered("<", a, b), c, d))
for _name, _instruction in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv").items():
    for _prefix in ("", "i"):
        _lanewise(getattr(operator, _prefix + _name), _arithmetic(_instruction))


@intrinsic
def lane_sum(_: Any, vector: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        total, half = values[0], vector.lanes
        while half := half // 2:
            lanes = ir.VectorType(_INT, half)
            parts = [lanes(list(range(start, start + half))) for start in (0, half)]
            total = builder.fadd(*(builder.shuffle_vector(total, total, part) for part in parts))
        return builder.extract_element(total, _INT(0))

    return vector.dtype(vector), generate


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        integers = ir.VectorType(_INT, vector.lanes)
        shifted = builder.shl(builder.bitcast(values[0], integers), integers([23] * vector.lanes))
        return builder.bitcast(shifted, values[0].type)

    return vector(vector), generate


@inline
def decay(x: Any) -> Any:
    """exp(x) of a float32 vector that is not positive, to 3e-7; zero well before subnormals."""
    rounder = 1.5 * 2**23 + 127  # adding it leaves a biased exponent in the lowest bits
    power = x * 1.4426950408889634
    rounded = power + rounder
    f = power - (rounded - rounder)
    series = ((1.3276472e-3 * f + 9.6755413e-3) * f + 5.5507133e-2) * f + 0.2402212
    series = (series * f + 0.69314697) * f + 1.0000001
    return if_less(x, -40, 0, series * _low_bits_as_exponent(rounded))
