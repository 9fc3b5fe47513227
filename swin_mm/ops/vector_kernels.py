"""CPU kernels that form weighted sums of channel vectors: tile transforms and banded products.

Arrays are contiguous, with a multiple of LANES channels last. Each kernel works on items `start`
to `stop`, and no two items write the same place, so results do not depend on the thread count.
The vector type is in this file because numba's cache watches only the file of a kernel.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model
from numpy import ndarray

from swin_mm.ops.dispatch import LANES

intrinsic: Any = numba.extending.intrinsic  # its stubs count the typing context as an argument


class Vector(types.Type):
    """LANES floats held in registers, which LLVM's loop vectoriser would not manage by itself."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def _address(context: Any, builder: Any, signature: Any, values: list) -> Any:
    """A vector pointer to `array[index]`, the first two arguments of an intrinsic."""
    array, index = signature.args[:2]
    indices = cgutils.unpack_tuple(builder, values[1])
    indices = [context.cast(builder, i, t, types.intp) for i, t in zip(indices, index, strict=True)]
    struct = context.make_array(array)(context, builder, values[0])
    pointer = cgutils.get_item_pointer(context, builder, array, struct, indices)
    return builder.bitcast(pointer, context.get_value_type(Vector(array.dtype)).as_pointer())


@intrinsic
def _load(_: Any, array: Any, index: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return Vector(array.dtype)(array, index), generate


@intrinsic
def _store(_: Any, array: Any, index: Any, vector: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.void(array, index, vector), generate


@intrinsic
def _zeros(_: Any, like: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return Vector(like.dtype)(like), generate


@intrinsic
def _add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        total, factor, vector = values
        first = builder.insert_element(vector, factor, ir.IntType(32)(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        product = builder.fmul(factors, vector, flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    return total(total, total.dtype, vector), generate


@intrinsic
def _relu(_: Any, vector: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, values: list) -> Any:
        zeros = values[0].type(None)
        return builder.select(builder.fcmp_ordered("<", values[0], zeros), zeros, values[0])

    return vector(vector), generate


def _kernel(function: Callable) -> Callable:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no writable folder for the cache, as in a read-only container
        return numba.njit(function, **options)


@_kernel
def _corner(tile: int, side: int, height: int, width: int) -> tuple[int, int, int]:
    """The image, top row and left column of a tile."""
    down, across = -(-height // side), -(-width // side)
    return tile // (down * across), tile // across % down * side, tile % across * side


@_kernel
def tiles_to_points(
    start: int, stop: int, image: ndarray, points: ndarray, matrix: ndarray, first: int, side: int
) -> None:
    """points[:, i] = matrix · tile · matrixᵀ, for tile `first + i` of the zero-padded image.

    image is (N, H, W, C), points (P², tiles, C) and matrix (P, side + the tile's two borders).
    """
    _, height, width, channels = image.shape
    count, span = matrix.shape
    border = (span - side) // 2
    half = np.empty((count, span, channels), image.dtype)
    for i in range(start, stop):
        n, top, left = _corner(first + i, side, height, width)
        top, left = top - border, left - border
        y0, y1 = max(0, -top), min(span, height - top)
        x0, x1 = max(0, -left), min(span, width - left)
        for x in range(x0, x1):
            for c in range(0, channels, LANES):
                for a in range(count):
                    total = _zeros(image)
                    for y in range(y0, y1):
                        pixel = _load(image, (n, top + y, left + x, c))
                        total = _add_scaled(total, matrix[a, y], pixel)
                    _store(half, (a, x, c), total)
        for a in range(count):
            for b in range(count):
                for c in range(0, channels, LANES):
                    total = _zeros(image)
                    for x in range(x0, x1):
                        total = _add_scaled(total, matrix[b, x], _load(half, (a, x, c)))
                    _store(points, (a * count + b, i, c), total)


@_kernel
def points_to_tiles(
    start: int,
    stop: int,
    image: ndarray,
    points: ndarray,
    matrix: ndarray,
    first: int,
    bias: ndarray,
    relu: bool,
) -> None:
    """Tile `first + i` of the image = matrixᵀ · points[:, i] · matrix + bias."""
    _, height, width, channels = image.shape
    count, side = matrix.shape
    half = np.empty((side, count, channels), image.dtype)
    for i in range(start, stop):
        n, top, left = _corner(first + i, side, height, width)
        rows, columns = min(side, height - top), min(side, width - left)
        for b in range(count):
            for c in range(0, channels, LANES):
                for y in range(rows):
                    total = _zeros(image)
                    for a in range(count):
                        point = _load(points, (a * count + b, i, c))
                        total = _add_scaled(total, matrix[a, y], point)
                    _store(half, (y, b, c), total)
        for y in range(rows):
            for x in range(columns):
                for c in range(0, channels, LANES):
                    total = _load(bias, (c,))
                    for b in range(count):
                        total = _add_scaled(total, matrix[b, x], _load(half, (y, b, c)))
                    _store(image, (n, top + y, left + x, c), _relu(total) if relu else total)


@_kernel
def banded_product(
    start: int, stop: int, x: ndarray, out: ndarray, matrix: ndarray, bands: ndarray, base: ndarray
) -> None:
    """out (B, O, C) = matrix (O, I) · x (B, I, C) + base, unless that is empty.

    Row o of the matrix is zero outside columns bands[o, 0] to bands[o, 1].
    """
    _, rows, channels = out.shape
    for item in range(start, stop):
        n, row = item // rows, item % rows
        for c in range(0, channels, LANES):
            total = _load(base, (n, row, c)) if len(base) else _zeros(x)
            for i in range(bands[row, 0], bands[row, 1]):
                total = _add_scaled(total, matrix[row, i], _load(x, (n, i, c)))
            _store(out, (n, row, c), total)
