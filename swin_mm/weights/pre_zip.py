"""The file format of torch before 1.6, in which mmdet and mmseg publish their models.

It is five pickles in a row: a magic number, a version, facts about the machine, the contents and
the keys of their storages. Each storage follows in that order, as its number of elements (int64)
and its bytes, both little-endian. torch no longer opens such a file with its weights-only reader.
"""

import os
from io import BufferedReader
from typing import Any, override

import numpy as np
import torch
from torch._weights_only_unpickler import Unpickler
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION
from torch.storage import TypedStorage

SIGNATURE = b"\x80\x02\x8a\x0a"  # pickle protocol 2, then a ten-byte integer


class _Reader(Unpickler):
    """torch's weights-only reader, with storages that together cannot exceed the file."""

    def __init__(self, file: BufferedReader) -> None:
        super().__init__(file, encoding="utf-8")
        self.buffers: dict[str, np.ndarray] = {}  # each (elements, bytes of one)
        self.room = os.fstat(file.fileno()).st_size

    @override
    def persistent_load(self, pid: Any) -> TypedStorage:
        _, kind, key, _, elements, view = pid
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if key not in self.buffers:
            if not 0 <= elements * dtype.itemsize <= self.room:
                raise ValueError("the storages are larger than the file")
            self.buffers[key] = np.zeros((elements, dtype.itemsize), np.uint8)
            self.room -= self.buffers[key].nbytes
        if view is not None or self.buffers[key].shape != (elements, dtype.itemsize):
            raise ValueError("a storage is described in two ways")
        # It cannot grow, so torch refuses a tensor whose offset, size and strides reach past it.
        storage = torch.from_numpy(self.buffers[key]).untyped_storage()
        return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def load(file: BufferedReader) -> Any:
    """What was saved in `file`, on the CPU. Only what `torch.serialization` allows is built."""
    reader = _Reader(file)
    if (reader.load(), reader.load()) != (MAGIC_NUMBER, PROTOCOL_VERSION):
        raise ValueError("not a file of torch.save")
    reader.load()
    # Only the contents give the storages' types, so they are read before and after their data.
    start = file.tell()
    reader.load()
    keys = reader.load()
    if sorted(keys) != sorted(reader.buffers):
        raise ValueError("the file lists other storages than its tensors use")
    for buffer in map(reader.buffers.__getitem__, keys):
        elements = int.from_bytes(file.read(8), "little")
        if elements != len(buffer) or file.readinto(buffer.reshape(-1).data) != buffer.nbytes:
            raise ValueError("a storage is cut short")
    file.seek(start)
    reader.memo.clear()
    contents = reader.load()
    torch._utils._validate_loaded_sparse_tensors(weights_only=True)
    return contents
