"""Explicit vectors for numba kernels, which LLVM's loop vectoriser would not hold in registers.

Vectors take `+ - * /` with each other and with numbers. Nothing checks bounds.
"""

import operator
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import caching, cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

_VERSION = zlib.crc32(Path(__file__).read_bytes())
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]  # also a key of numba's cache
REGISTER = 16 if "+avx512f" in _FEATURES else 8  # float32 lanes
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
    compiled: Any = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no writable folder for the cache, as in a read-only container
        compiled._cache = _Cache(function)
    return compiled


class _Cache(caching.FunctionCache):
    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except EOFError, pickle.UnpicklingError:  # a crash or a full disk cut a file short
            self.flush()
            return None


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


def _address(context: Any, builder: Any, signature: Any, values: list, first: int = 0) -> Any:
    """A pointer to `array[index]`, two of an intrinsic's arguments from the `first` on."""
    array, index = signature.args[first : first + 2]
    indices = cgutils.unpack_tuple(builder, values[first + 1])
    indices = [context.cast(builder, i, t, types.intp) for i, t in zip(indices, index, strict=True)]
    struct = context.make_array(array)(context, builder, values[first])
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


def _first_lanes(context: Any, builder: Any, count: Any, lanes: int) -> Any:
    """The mask of the lanes below `count`, a 64-bit integer."""
    integers = ir.VectorType(_INT, lanes)
    count = builder.insert_element(integers(None), builder.trunc(count, _INT), _INT(0))
    count = builder.shuffle_vector(count, count, integers(None))
    return builder.icmp_signed("<", integers(list(range(lanes))), count)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def load_first(_: Any, array: Any, index: Any, count: Any, others: Any) -> tuple:
    """The float32 vector `others`, with its first `count` lanes read from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        address = _address(context, builder, signature, values)
        mask = _first_lanes(context, builder, values[2], others.lanes)
        name = f"llvm.masked.load.v{others.lanes}f32.p0"
        return _call(builder, name, values[3].type, address, _INT(4), mask, values[3])

    return others(array, index, types.int64, others), generate


@intrinsic
def store_first(_: Any, array: Any, index: Any, count: Any, vector: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> None:
        address = _address(context, builder, signature, values)
        mask = _first_lanes(context, builder, values[2], vector.lanes)
        name = f"llvm.masked.store.v{vector.lanes}f32.p0"
        _call(builder, name, ir.VoidType(), values[3], address, _INT(4), mask)

    return types.void(array, index, types.int64, vector), generate


@intrinsic
def _pointer(_: Any, address: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(address), generate


@inline
def floats_at(address: int) -> Any:
    """The float32 memory from `address` on, for tensors of any strides with one compilation."""
    return numba.carray(_pointer(address), 0)


@intrinsic
def transpose(
    _: Any, source: Any, at: Any, step: Any, target: Any, to: Any, target_step: Any
) -> tuple:
    """Transpose the 16×16 float32 square at `source[at]`, rows `step` apart, into `target[to]`."""

    def generate(context: Any, builder: Any, signature: Any, values: list) -> None:
        pointer, integers = ir.VectorType(ir.FloatType(), 16).as_pointer(), ir.VectorType(_INT, 16)

        def square(first: int) -> list:
            corner, step = _address(context, builder, signature, values, first), values[first + 2]
            rows = (builder.gep(corner, [builder.mul(step, step.type(i))]) for i in range(16))
            return [builder.bitcast(row, pointer) for row in rows]

        rows = [builder.load(row, align=4) for row in square(0)]
        halves = [integers([h + i // 2 + i % 2 * 16 for i in range(16)]) for h in (0, 8)]
        for _ in range(4):  # each round of interleaving moves one bit from row to column
            rows = [builder.shuffle_vector(*rows[i::8], h) for i in range(8) for h in halves]
        for row, place in zip(rows, square(3), strict=True):
            builder.store(row, place, align=4)

    return types.void(source, at, types.intp, target, to, types.intp), generate


@intrinsic
def bfloat16_pair(_: Any, low: Any, high: Any) -> tuple:
    """Two float32 vectors, rounded to bfloat16, in the halves of one vector's lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        integers = ir.VectorType(_INT, low.lanes)
        half, shift, top = (integers([n] * low.lanes) for n in (1 << 15, 16, -1 << 16))
        first, second = (builder.add(builder.bitcast(x, integers), half) for x in values)
        both = builder.or_(builder.lshr(first, shift), builder.and_(second, top))
        return builder.bitcast(both, values[0].type)

    return low(low, high), generate


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16)


def _multiply_add(context: Any, builder: Any, total: Any, a: Any, b: Any) -> Any:
    return builder.fadd(total, builder.fmul(a, b, flags=["contract"]), flags=["contract"])


def _add_pairs(context: Any, builder: Any, total: Any, a: Any, b: Any) -> Any:
    """`total` plus both products of each lane's `bfloat16_pair`."""
    lanes = total.type.count
    if "+avx512bf16" not in _FEATURES:
        integers = ir.VectorType(_INT, lanes)
        for keep, operand in ((builder.shl, 16), (builder.and_, -1 << 16)):
            halves = (
                keep(builder.bitcast(x, integers), integers([operand] * lanes)) for x in (a, b)
            )
            total = _multiply_add(
                context, builder, total, *(builder.bitcast(x, a.type) for x in halves)
            )
        return total
    sums = []
    for start in range(0, lanes, 16):
        register = ir.VectorType(_INT, 16)(list(range(start, start + 16)))
        part, *pairs = (builder.shuffle_vector(x, x, register) for x in (total, a, b))
        pairs = [builder.bitcast(x, ir.VectorType(_BFloat16(), 32)) for x in pairs]
        sums.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", part.type, part, *pairs))
    while len(sums) > 1:
        joined = list(range(2 * sums[0].type.count))
        order = ir.VectorType(_INT, len(joined))(joined)
        sums = [builder.shuffle_vector(*pair, order) for pair in batched(sums, 2, strict=True)]
    return sums[0]


def _outer_product(add: Callable) -> Callable:
    @intrinsic
    def add_outer(_: Any, array: Any, index: Any, step: Any, row: Any, totals: Any) -> tuple:
        def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
            first, sums = _address(context, builder, signature, values), []
            for i, total in enumerate(cgutils.unpack_tuple(builder, values[4])):
                factor = builder.load(
                    builder.gep(first, [builder.mul(values[2], values[2].type(i))])
                )
                factor = _as_vector(context, builder, factor, array.dtype, row)
                sums.append(add(context, builder, total, values[3], factor))
            return context.make_tuple(builder, totals, sums)

        return totals(array, index, types.intp, row, totals), generate

    return add_outer


# add_outer(array, index, step, row, totals) is the tuple of each totals[i] + row * the value
# `i * step` places after array[index]. The second takes vectors of 32 `bfloat16_pair`s.
add_outer, add_outer_pairs = _outer_product(_multiply_add), _outer_product(_add_pairs)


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
        to_read, nearest_cache, data = _INT(0), _INT(3), _INT(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, to_read, nearest_cache, data)

    return types.void(array, index), generate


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


def _reduction(combine: Callable) -> Callable:
    @intrinsic
    def reduce(_: Any, vector: Any) -> tuple:
        def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
            total, half = values[0], vector.lanes
            while half := half // 2:
                lanes = ir.VectorType(_INT, half)
                parts = [lanes(list(range(start, start + half))) for start in (0, half)]
                total = combine(builder, *(builder.shuffle_vector(total, total, p) for p in parts))
            return builder.extract_element(total, _INT(0))

        return vector.dtype(vector), generate

    return reduce


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(lambda ops, a, b: ops.select(ops.fcmp_ordered("<", a, b), b, a))


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        integers = ir.VectorType(_INT, vector.lanes)
        shifted = builder.shl(builder.bitcast(values[0], integers), integers([23] * vector.lanes))
        return builder.bitcast(shifted, values[0].type)

    return vector(vector), generate


@inline
def exp(x: Any) -> Any:
    """exp(x) of a float32 vector that is not positive, to 3e-7; zero well before subnormals."""
    rounder = 1.5 * 2**23 + 127  # adding it leaves a biased exponent in the lowest bits
    power = x * 1.4426950408889634
    rounded = power + rounder
    f = power - (rounded - rounder)
    series = ((1.3276472e-3 * f + 9.6755413e-3) * f + 5.5507133e-2) * f + 0.2402212
    series = (series * f + 0.69314697) * f + 1.0000001
    return if_less(x, -40, 0, series * _low_bits_as_exponent(rounded))
