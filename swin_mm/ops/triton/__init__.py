"""GPU kernels. Importing any of them needs Triton.

Nothing that depends on the size of an input is a compile-time constant, so new sizes compile
nothing. `dispatch.uses_triton` says where they run.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

# Triton's own functions are interpreted only if the variable was set before its first import.
INTERPRETED = tl.constexpr(
    triton.knobs.runtime.interpret and not isinstance(tl.sum, triton.JITFunction)
)
_PROGRAMS_PER_PROCESSOR = 4


def obstacle(device: torch.device) -> str | None:
    """What the kernels need and `device` lacks, if anything."""
    if INTERPRETED:
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"an NVIDIA GPU, not '{device}' (or, to debug, TRITON_INTERPRET=1)"
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's launcher
    except Exception as error:  # of whichever kind the compiler or the loader raises
        return f"a C compiler and Python's headers, with which Triton starts ({error})"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"compute capability 8.0, which the {torch.cuda.get_device_name(device)} lacks"
    return None


@cache
def programs(device: torch.device) -> int:
    """How many programs fill the device."""
    if device.type != "cuda":
        return 8
    return _PROGRAMS_PER_PROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    """Run `kernel` on the device of its first argument."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **{"enable_fp_fusion": True, **settings})
