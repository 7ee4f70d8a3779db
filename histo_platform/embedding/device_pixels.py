"""Making tiles on a GPU, so that the CPU's cores only decode.

This is `TileReader`'s work in torch, which runs on a CPU too and is tested against it there.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from histo_platform.embedding.pixels import TilePixels, TileReader
from histo_platform.errors import DeviceError
from histo_platform.slides.blocks import TileBlock
from histo_platform.slides.levels import Windows
from histo_platform.slides.quality import sharpness_of_rows, sharpness_rows
from histo_platform.slides.resample import blur_weights
from histo_platform.slides.stains import REINHARD_CONSTANTS, reinhard_maps

SPARE_SHARE_OF_MEMORY = 1 / 16
BUFFER_STEP_BYTES = 3 * 2**24
_PAGE_BYTES = 2**21
# OpenCV's weights of red, green and blue in a grey level. Their sums are exact in float32.
_GREY = np.array([9798, 19235, 3735], np.float32) / 2**15


def reader_for(device: str) -> TileReader:
    """The fastest way to make tiles for an encoder on this device."""
    return CudaTileReader(device) if device.startswith("cuda") else TileReader()


class _Constants(NamedTuple):
    """What all blocks of one geometry need on the device."""

    steps: Tensor
    """0, 1, 2... along a window."""
    rows: Tensor
    centres: Tensor
    """(2, side): x and y of a tile's pixels, from -1 to 1 across its window."""
    blur: Tensor
    grey: Tensor
    reinhard: Tensor


class TorchTileReader(TileReader):
    """Decodes into buffers that it reuses, and leaves all other work to torch."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._free_buffers: deque[np.ndarray] = deque()
        self._constants = lru_cache(64)(self._make_constants)

    @property
    def block_px(self) -> int:
        """Torch's calls cost the same for a block of any size, so a large GPU gets large ones."""
        return super().block_px * (4 if self.spare_bytes > 2 * 10**9 else 2)

    def read(self, block: TileBlock, with_statistics: bool = False) -> TilePixels:
        if block.slide.converts_colours:  # Only the CPU can apply an ICC profile.
            return super().read(block, with_statistics)
        with ExitStack() as loans:
            windows = block.decode(partial(self._lend_buffer, loans))
            with self._on_device():
                pixels, *measures = self.make_tiles(block, windows, with_statistics)
                measures = [measure.to("cpu", non_blocking=True) for measure in measures]
        sharpness, *moments = (measure.numpy() for measure in measures)
        statistics = None
        if moments:
            mean, squares = (moment / block.side_px**2 for moment in moments)
            statistics = np.stack([mean, np.sqrt((squares - mean**2).clip(0))], axis=1) / 255
        return TilePixels(pixels, block.corrupt_shares(windows), sharpness, statistics)

    def select(self, pixels: Any, chosen: np.ndarray) -> Any:
        if isinstance(pixels, np.ndarray):
            return pixels[chosen]
        with self._on_device():
            return pixels[self._upload(np.flatnonzero(chosen))]

    def make_tiles(self, block: TileBlock, windows: Windows, with_sums: bool) -> list[Tensor]:
        """Queue all work on a block: its pixels, their sharpness, and perhaps their sums."""
        side, span, starts = block.side_px, tuple(block.span.tolist()), block.starts
        is_exact = span == (side, side) and not starts.any()
        window_px = side if is_exact else math.ceil(max(span)) + 1
        constants = self._constants(side, span, window_px)
        table, boxes, pieces = map(self._upload, (windows.table, windows.boxes, windows.pieces))
        pixels = _gather(pieces, table, boxes, constants.steps)
        if not is_exact:
            shifts = self._upload((starts[..., None] * 2 / window_px).astype(np.float32))
            pixels = _resample(pixels, constants.centres + shifts, constants.blur)
        grey = _half_size_grey(pixels.index_select(1, constants.rows), constants.grey)
        if block.slide.stain:
            pixels = _recolour(pixels, *reinhard_maps(pixels, constants.reinhard))
        results = [pixels, sharpness_of_rows(grey, side)]
        if with_sums:  # In whole numbers, so that the order of adding leaves no trace.
            wide = pixels.int()
            results += [wide.sum((1, 2)), (wide * wide).sum((1, 2))]
        return results

    def _make_constants(self, side: int, span: tuple[float, ...], window_px: int) -> _Constants:
        centres = np.outer(span, np.arange(side) + 0.5) / side * 2 / window_px - 1
        fractional = (centres, blur_weights(span[0] / side), _GREY)
        arrays = [np.arange(window_px), sharpness_rows(side)]
        arrays += [values.astype(np.float32) for values in fractional]
        return _Constants(*map(self._upload, [*arrays, REINHARD_CONSTANTS]))

    def _lend_buffer(self, loans: ExitStack, shape: tuple[int, ...]) -> np.ndarray:
        size, buffer = math.prod(shape), np.empty(0, np.uint8)
        with suppress(IndexError):
            buffer = self._free_buffers.pop()
        if len(buffer) < size:
            buffer = self._new_buffer((size // BUFFER_STEP_BYTES + 1) * BUFFER_STEP_BYTES)
        loans.callback(self._free_buffers.append, buffer)
        return buffer[:size].reshape(shape)

    def _new_buffer(self, size: int) -> np.ndarray:
        # NumPy asks for huge pages and torch does not. Decoding into them is 5% faster.
        memory = np.empty(size + _PAGE_BYTES, np.uint8)
        # It starts a page of its own, since a page can be pinned only once.
        return memory[-memory.ctypes.data % _PAGE_BYTES :][:size]

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Surrounds torch's work, all of which is finished once this ends."""
        with torch.inference_mode():
            yield


class CudaTileReader(TorchTileReader):
    """Decodes into pinned memory, and works on a stream of its own beside the model's."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        memory = torch.cuda.get_device_properties(device).total_memory
        self.spare_bytes = int(memory * SPARE_SHARE_OF_MEMORY)
        # One stream, so that all threads' temporary tensors share their memory.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._launching = threading.Lock()

    @property
    def threads(self) -> int:
        return super().threads * 5 // 4 + 1  # Some are always waiting for the GPU.

    def _new_buffer(self, size: int) -> np.ndarray:
        buffer, cuda = super()._new_buffer(size), torch.cuda.cudart()
        with _blaming_the_device(), torch.cuda.device(self._device):
            torch.cuda.check_error(cuda.cudaHostRegister(buffer.ctypes.data, size, 0))
        weakref.finalize(buffer.base, cuda.cudaHostUnregister, buffer.ctypes.data).atexit = False
        return buffer

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with _blaming_the_device(), torch.cuda.device(self._device):
            with self._launching, torch.cuda.stream(self._stream), torch.inference_mode():
                yield
                # Blocking: a waiting thread sleeps, and leaves its core to one that decodes.
                finished = self._stream.record_event(torch.cuda.Event(blocking=True))
            finished.synchronize()


@contextmanager
def _blaming_the_device() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(f"The GPU failed while preparing tiles: {error!r}") from error


def _gather(pieces: Tensor, table: Tensor, boxes: Tensor, steps: Tensor) -> Tensor:
    """Put `Windows` together as uint8 (n, side, side, 3), repeating their last row and column."""
    height, width = pieces.shape[1:3]
    corners, ends = boxes.unsqueeze(2).chunk(2, dim=1)
    x, y = torch.minimum(corners + steps, ends - 1).unbind(1)
    x, y = x.unsqueeze(1), y.unsqueeze(2)
    numbers = torch.arange(len(table), device=table.device).view(-1, 1, 1)
    return pieces[table[numbers, y // height, x // width], y % height, x % width]


def _resample(windows: Tensor, centres: Tensor, blur: Tensor) -> Tensor:
    """Filter uint8 (n, height, width, 3), and interpolate it at (n, 2, side) x and y."""
    images = windows.permute(0, 3, 1, 2).float()
    if radius := len(blur) // 2:
        images = functional.pad(images, [radius] * 4, "replicate")
        for axis in (2, 3):  # Not a convolution, which a GPU may round to 10 bits.
            images = _sum_shifted(images, blur, axis)
    x, y = torch.broadcast_tensors(centres[:, 0, None, :], centres[:, 1, :, None])
    images = functional.grid_sample(images, torch.stack([x, y], -1), "bicubic", "border", False)
    tiles = images.round_().clamp_(0, 255).permute(0, 2, 3, 1)
    return tiles.to(torch.uint8, memory_format=torch.contiguous_format)


def _sum_shifted(images: Tensor, weights: Tensor, axis: int) -> Tensor:
    length = images.shape[axis] - len(weights) + 1
    total = images.narrow(axis, 0, length) * weights[0]
    for shift in range(1, len(weights)):
        total.addcmul_(images.narrow(axis, shift, length), weights[shift])
    return total


def _recolour(pixels: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """Apply each tile's (3, 3) matrix and (3,) offset to uint8 (n, height, width, 3)."""
    matrices, total = matrices.float()[:, None, None], offsets.float()[:, None, None]
    for channel in range(3):  # Not a matrix product, which a GPU may round to 10 bits.
        total = torch.addcmul(total, pixels[..., channel, None], matrices[..., channel])
    return total.round_().clamp_(0, 255).to(torch.uint8)


def _half_size_grey(rows: Tensor, weights: Tensor) -> Tensor:
    """uint8 (n, rows, width, 3) as float32 grey levels at half size, rounded as OpenCV does."""
    grey = (rows * weights).sum(-1).add_(0.5).floor_()
    return functional.avg_pool2d(grey, 2, ceil_mode=True).add_(0.5).floor_()
