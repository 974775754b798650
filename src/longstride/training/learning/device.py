"""Chooses the device that a head is trained on, and the precision."""

import timeit
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longstride.errors import LongstrideError

_TRIAL_SIZE = 384


def choose_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


@contextmanager
def explaining_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LongstrideError(
            "The GPU ran out of memory. The same command resumes: free some first, or set "
            "CUDA_VISIBLE_DEVICES to nothing to train on the processor."
        ) from error


def autocast(device: torch.device) -> torch.autocast:
    """Returns an autocast to bfloat16, enabled where the hardware has it. Emulated, it is far slower."""
    if device.type == "cuda":
        return torch.autocast("cuda", torch.bfloat16, torch.cuda.is_bf16_supported(including_emulation=False))
    faster = device.type == "cpu" and _seconds(torch.bfloat16) < 0.8 * _seconds(torch.float32)
    return torch.autocast("cpu", torch.bfloat16, faster)


def _seconds(dtype: torch.dtype) -> float:
    matrix = torch.ones(_TRIAL_SIZE, _TRIAL_SIZE, dtype=dtype)
    return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5))
