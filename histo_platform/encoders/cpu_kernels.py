"""Steps between a block's products, each one pass over memory where torch would make several.

They take bfloat16, which Numba sees as its bits, and let go of the interpreter lock. They are
compiled for this CPU on first use, in about two seconds, and cached.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from histo_platform.encoders.layers import Norm

# Sums may be reordered, so that they vectorise. Infinities and NaNs keep their meaning.
_kernel = numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


def add_and_norm(x: Tensor, update: Tensor, norm: Norm) -> Tensor:
    """As `layers.add_and_norm`, for float32 `x`. The result takes the place of `update`."""
    update = update.contiguous().view(x.shape)
    rows, other = (tensor.view(-1, x.shape[-1]) for tensor in (x, update))
    affine = norm.weight.numpy(), norm.bias.numpy()
    _add_and_norm(rows.numpy(), _bits(other), *affine, np.float32(norm.eps))
    return update


def channel_lengths(qkv: Tensor) -> Tensor:
    """As `folded_xcit.channel_lengths`."""
    squares = torch.zeros(len(qkv), 2 * qkv.shape[2] // 3)
    _add_squares(_bits(qkv), squares.numpy())
    return squares.sqrt_()


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """As torch's `scaled_dot_product_attention`, which is three times slower on an AMD core."""
    scores = queries.contiguous() @ keys.contiguous().mT
    _softmax(_bits(scores.flatten(0, -2)), np.float32(queries.shape[-1] ** -0.5))
    return scores @ values


def _bits(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.uint16).numpy()


@numba.njit(inline="always")
def _widen(bits: np.uint16) -> np.float32:
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


@numba.njit(inline="always")
def _narrow(value: np.float32) -> np.uint16:
    """Rounds to the nearest, and ties to even."""
    bits = np.float32(value).view(np.uint32)
    odd = np.uint32((bits >> np.uint32(16)) & np.uint32(1))
    return np.uint16(np.uint32(bits + np.uint32(0x7FFF) + odd) >> np.uint32(16))


@numba.njit(inline="always")
def _exp(value: np.float32) -> np.float32:
    """Within 0.01%, for values from -44 to 0. Unlike the library's, it vectorises."""
    power = value * np.float32(np.log2(np.e))
    if power < np.float32(-64):  # Well above the subnormal numbers, which some CPUs are slow on.
        power = np.float32(-64)
    whole = np.floor(power)
    rest = power - whole
    # A cubic that is fitted to 2 ** rest, times 2 ** whole, which is written as a float's exponent.
    cubic = np.float32(0.2261) + rest * np.float32(0.0780)
    cubic = np.float32(0.99993) + rest * (np.float32(0.6958) + rest * cubic)
    return cubic * np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)).view(np.float32)


@numba.njit(inline="always")
def _in_order(bits: np.int16) -> np.int16:
    """Turn bfloat16's bits into an integer that sorts as the number does, or turn it back."""
    return np.int16(bits ^ ((bits >> np.int16(15)) & np.int16(0x7FFF)))


@_kernel
def _softmax(scores: np.ndarray, scale: np.float32) -> None:
    weights = np.empty(scores.shape[1], np.float32)
    for index in range(len(scores)):
        row = scores[index]
        largest = np.int16(-0x8000)
        for c in range(len(row)):  # Only a search among integers vectorises.
            largest = max(largest, _in_order(np.int16(row[c])))
        shift, total = _widen(np.uint16(_in_order(largest))), np.float32(0)
        for c in range(len(row)):
            weights[c] = _exp((_widen(row[c]) - shift) * scale)
            total += weights[c]
        share = np.float32(1) / total
        for c in range(len(row)):
            row[c] = _narrow(weights[c] * share)


@_kernel
def _add_and_norm(
    x: np.ndarray, update: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: np.float32
) -> None:
    dim = x.shape[1]
    for index in range(len(x)):
        row, other = x[index], update[index]
        total = squares = np.float32(0)
        for c in range(dim):
            value = row[c] + _widen(other[c])
            row[c] = value
            total += value
        mean = total / np.float32(dim)
        for c in range(dim):
            squares += (row[c] - mean) * (row[c] - mean)
        scale = np.float32(1) / np.sqrt(squares / np.float32(dim) + eps)
        for c in range(dim):
            other[c] = _narrow((row[c] - mean) * scale * weight[c] + bias[c])


@_kernel
def _add_squares(values: np.ndarray, squares: np.ndarray) -> None:
    for image in range(len(values)):
        sums = squares[image]
        for token in range(values.shape[1]):
            row = values[image, token]
            for c in range(len(sums)):
                sums[c] += _widen(row[c]) * _widen(row[c])
