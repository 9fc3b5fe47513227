"""Open a checkpoint file without running anything that it names.

torch's weights-only reader does the reading. It refuses the objects that training scripts leave
beside the weights, so each of those names is mapped to a stand-in here, which keeps the data and
has none of the real object's behaviour.
"""

import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from mmengine.logging import HistoryBuffer

from swin_mm.errors import UserError
from swin_mm.weights import pre_zip

# A tensor or array counts as one. A few bytes of lists that share their parts can unfold to
# billions.
MAX_VALUES = 3_000_000


class _StandIn:
    """Records what a pickle passes to a constructor and to `__setstate__`."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_StandIn):
    """numpy's own `__setstate__` trusts the file's flags, and so lets it forge pointers."""

    def decode(self, data: bytes) -> np.ndarray:
        if not re.fullmatch(r"[biufcSU]\d{1,6}", self.args[0]) or self.state[1] not in (
            "<",
            ">",
            "|",
        ):
            raise ValueError("unsupported numpy dtype")
        dtype = np.dtype(self.state[1] + self.args[0])
        return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))


class _Array(_StandIn):
    def value(self) -> Any:
        _, shape, dtype, fortran, data = self.state
        if isinstance(data, list):  # an array of objects
            return data
        return _Dtype.decode(dtype, data).reshape(shape, order="F" if fortran else "C")


class _History(_StandIn):
    """The real class would adopt the file's statistics functions for the whole process."""

    def value(self) -> HistoryBuffer:
        values, counts = (
            _Array.value(self.state[key]) for key in ("_log_history", "_count_history")
        )
        return HistoryBuffer(values, counts, int(self.state["max_length"]))


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return _Dtype.decode(dtype, data).item()


def _nothing(*args: Any) -> None:
    return None


def _joiner(kind: type[PurePath]) -> Callable[..., str]:
    return lambda *parts: str(kind(*parts))


_STAND_INS: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _nothing,  # only ever an argument of _reconstruct
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    "mmengine.logging.history_buffer.HistoryBuffer": _History,
    "builtins.getattr": _nothing,  # how HistoryBuffer pickles its statistics functions
    "builtins.bytes": lambda: b"",
    **{
        f"{module}.{pure}{name}": _joiner(kind)
        for module in ("pathlib", "pathlib._local")  # the second in Python 3.13
        for pure in ("", "Pure")
        for name, kind in (("PosixPath", PurePosixPath), ("WindowsPath", PureWindowsPath))
    },
    "yacs.config.CfgNode": OrderedDict,
    "mmengine.config.config.ConfigDict": OrderedDict,
    "mmcv.utils.config.ConfigDict": OrderedDict,
    "argparse.Namespace": OrderedDict,
}
_LOCK = threading.Lock()  # torch's list of allowed names is process-wide


def file_kind(path: Path) -> str | None:
    """'safetensors', 'zip', 'pre-zip' or None, from the first bytes."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[4:] == b"\0\0\0\0{":
        return "safetensors"
    return {b"PK\x03\x04": "zip", pre_zip.SIGNATURE: "pre-zip"}.get(start[:4])


def open_file(path: Path, map_location: Any = "cpu") -> Any:
    """What was saved in `path`, by torch or by safetensors."""
    try:
        kind = file_kind(path)
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). Check its permissions.") from error
    if kind is None:
        what = "was not written by torch.save or safetensors" if path.stat().st_size else "is empty"
        raise UserError(
            f"{path} is not a checkpoint: it {what}. Check the path, or get the file again."
        )
    try:
        if kind == "safetensors":
            return safetensors.torch.load_file(path)
        stand_ins: list[Any] = [(stand_in, name) for name, stand_in in _STAND_INS.items()]
        allowed = torch.serialization.safe_globals(stand_ins)
        with _LOCK, allowed, warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # torch's advice is to load the file unsafely
            if kind == "zip":
                _check_sums(path)
                contents = torch.load(file, map_location, weights_only=True)
            else:
                contents = pre_zip.load(file)
        return _settle(contents, iter(range(MAX_VALUES)))
    except Exception as error:  # damaged pickles and archives fail with errors of every type
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            fault = f"holds a Python object ({named[1]}), and opening it could run code"
        elif "Unsupported operand 149" in str(error):  # the FRAME instruction
            fault = "was saved with pickle_protocol 4 or later, which torch cannot open safely"
        else:
            raise UserError(
                f"{path} is cut short, damaged or not a checkpoint of weights. "
                "Replace it with a whole copy."
            ) from error
        raise UserError(
            f"{path} {fault}. Have its weights saved alone: torch.save(model.state_dict(), FILE)."
        ) from None


def _check_sums(path: Path) -> None:
    """torch does not, and one flipped bit can ruin a model. It writes 0 if told to skip them."""
    with zipfile.ZipFile(path) as archive:
        for entry in (entry for entry in archive.infolist() if entry.CRC):
            with archive.open(entry) as member:
                while member.read(1 << 20):  # raises at the end, if the sum differs
                    pass


def _settle(value: Any, budget: Iterator[int]) -> Any:
    """Replace the stand-ins inside `value` by their values."""
    next(budget)
    if isinstance(value, _Array | _History):
        return _settle(value.value(), budget)
    if isinstance(value, _Dtype):
        return str(value.args[0])
    if type(value) in (list, tuple):
        return type(value)([_settle(item, budget) for item in value])
    if isinstance(value, dict):
        attributes = getattr(value, "__dict__", {})  # a file can set these, and so shadow methods
        for name in attributes.keys() - {"_metadata"}:
            del attributes[name]
        for key in value:
            value[key] = _settle(value[key], budget)
    return value
