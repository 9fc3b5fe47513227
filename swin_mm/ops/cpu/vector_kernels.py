"""CPU kernels that form weighted sums of channel vectors: tile transforms and banded products.

Arrays are contiguous, with a multiple of LANES channels last. Each kernel works on items `start`
to `stop`, and no two items write the same place, so results do not depend on the thread count.
"""

import numpy as np
from numpy import ndarray

from swin_mm.ops.cpu.simd import if_less, inline, kernel, store, vectors_of
from swin_mm.ops.dispatch import LANES

CHUNK = 2048  # channels whose band of rows stays in a core's cache
load, zeros = vectors_of(LANES)


@inline
def _corner(tile: int, side: int, height: int, width: int) -> tuple[int, int, int]:
    """The image, top row and left column of a tile."""
    down, across = -(-height // side), -(-width // side)
    return tile // (down * across), tile // across % down * side, tile % across * side


@kernel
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
                    total = zeros(image)
                    for y in range(y0, y1):
                        pixel = load(image, (n, top + y, left + x, c))
                        total += matrix[a, y] * pixel
                    store(half, (a, x, c), total)
        for a in range(count):
            for b in range(count):
                for c in range(0, channels, LANES):
                    total = zeros(image)
                    for x in range(x0, x1):
                        total += matrix[b, x] * load(half, (a, x, c))
                    store(points, (a * count + b, i, c), total)


@kernel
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
                    total = zeros(image)
                    for a in range(count):
                        point = load(points, (a * count + b, i, c))
                        total += matrix[a, y] * point
                    store(half, (y, b, c), total)
        for y in range(rows):
            for x in range(columns):
                for c in range(0, channels, LANES):
                    total = load(bias, (c,))
                    for b in range(count):
                        total += matrix[b, x] * load(half, (y, b, c))
                    if relu:
                        total = if_less(total, 0, 0, total)
                    store(image, (n, top + y, left + x, c), total)


@kernel
def banded_product(
    start: int, stop: int, x: ndarray, out: ndarray, matrix: ndarray, bands: ndarray, base: ndarray
) -> None:
    """out (B, O, C) = matrix (O, I) · x (B, I, C) + base, unless that is empty.

    Row o of the matrix is zero outside columns bands[o, 0] to bands[o, 1].
    An item is one of B and a CHUNK of C.
    """
    _, rows, channels = out.shape
    for item in range(start, stop):
        n, chunk = divmod(item, -(-channels // CHUNK))
        for row in range(rows):
            for c in range(chunk * CHUNK, min(chunk * CHUNK + CHUNK, channels), LANES):
                total = load(base, (n, row, c)) if len(base) else zeros(x)
                for i in range(bands[row, 0], bands[row, 1]):
                    total += matrix[row, i] * load(x, (n, i, c))
                store(out, (n, row, c), total)
