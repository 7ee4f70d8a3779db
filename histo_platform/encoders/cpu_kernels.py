"""Builds cpu_kernels.c with the system's compiler, once, and calls it on tensors.

The calls release the interpreter lock, so that every core can run its own batch.
"""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from histo_platform.encoders.weights import cache_home

SOURCE = Path(__file__).with_suffix(".c")
# Named instruction sets rather than -march=native: machines may share a home folder.
FLAGS = "-O3 -shared -fPIC -fno-math-errno -mfma -mavx512f -mavx512vl -mavx512bw -mavx512bf16"
CHANNEL_MULTIPLE = 16
HEAD_WIDTHS = (32, 48, 64)


@cache
def library() -> ctypes.CDLL:
    """Raises OSError where there is no compiler, or it is too old for these instructions."""
    digest = hashlib.sha256(SOURCE.read_bytes() + FLAGS.encode()).hexdigest()[:16]
    path = cache_home() / "histo-platform" / f"cpu_kernels-{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder) / path.name
            compiler = shlex.split(os.environ.get("CC") or "cc")
            command = [*compiler, *FLAGS.split(), str(SOURCE), "-o", str(built), "-lm"]
            finished = subprocess.run(command, capture_output=True, text=True)
            if finished.returncode:
                raise OSError(f"{compiler[0]} failed: {finished.stderr}")
            built.replace(path)
    return ctypes.CDLL(str(path))


def gelu_(x: Tensor) -> Tensor:
    """In place, on contiguous bfloat16."""
    library().gelu_in_place(_bfloat16(x), ctypes.c_long(x.numel()))
    return x


def first_patches(pixels: Tensor, affine: Tensor) -> Tensor:
    """uint8 (n, h, w, 3) and (n, 2, 3) -> bfloat16 (n, h / 2, w / 2, 32), halves rounded up."""
    count, height, width, _ = pixels.shape
    patches = torch.empty(count, (height + 1) // 2, (width + 1) // 2, 32, dtype=torch.bfloat16)
    arrays = (_address(pixels, torch.uint8), _float32(affine), _bfloat16(patches))
    library().first_patches(*arrays, *_longs(count, height, width))
    return patches


def add_and_standardize_(x: Tensor, update: Tensor, eps: float) -> Tensor:
    """Add bfloat16 `update` to float32 `x`, then return `update` overwritten by `x` normed."""
    dim = x.shape[-1]
    library().add_and_standardize(
        _float32(x), _bfloat16(update), *_longs(x.numel() // dim, dim), ctypes.c_float(eps)
    )
    return update


def interact_locally_(x: Tensor, update: Tensor, weights: Tensor, eps: float) -> Tensor:
    """As `add_and_standardize_` on (n, rows, columns, dim), with local interaction in between."""
    *_, columns, dim = x.shape
    scratch = torch.empty(6, columns + 2, dim, dtype=torch.float32)
    arrays = (_float32(x), _bfloat16(update), _float32(weights), _float32(scratch))
    library().interact_locally(*arrays, *_longs(*x.shape), ctypes.c_float(eps))
    return update


def cross_covariance(qkv: Tensor, temperature: Tensor) -> Tensor:
    """bfloat16 (n, tokens, 3 * dim) and float32 (heads,) -> bfloat16 (n, tokens, dim)."""
    count, tokens, dim, heads = *qkv.shape[:2], qkv.shape[2] // 3, len(temperature)
    if dim // heads not in HEAD_WIDTHS:
        raise ValueError(f"heads of {dim // heads} channels are not among {HEAD_WIDTHS}")
    out = torch.empty(count, tokens, dim, dtype=torch.bfloat16)
    scratch = torch.empty(tokens + 1, dim // heads, dtype=torch.float32)
    arrays = (_bfloat16(qkv), _float32(temperature), _bfloat16(out), _float32(scratch))
    library().cross_covariance(*arrays, *_longs(count, tokens, dim, heads))
    return out


def _address(tensor: Tensor, dtype: torch.dtype) -> ctypes.c_void_p:
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous {dtype} tensor")
    return ctypes.c_void_p(tensor.data_ptr())


def _bfloat16(tensor: Tensor) -> ctypes.c_void_p:
    if tensor.shape[-1] % CHANNEL_MULTIPLE:
        raise ValueError(f"{tensor.shape[-1]} channels are not a multiple of {CHANNEL_MULTIPLE}")
    return _address(tensor, torch.bfloat16)


def _float32(tensor: Tensor) -> ctypes.c_void_p:
    return _address(tensor, torch.float32)


def _longs(*values: int) -> list[ctypes.c_long]:
    return [ctypes.c_long(value) for value in values]
