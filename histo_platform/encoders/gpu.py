"""Ways of running a network on a CUDA or Apple GPU, fastest first."""

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from histo_platform.encoders.agreement import Variant, summarize_error
from histo_platform.encoders.cuda_ring import Ring, is_out_of_memory, release_memory
from histo_platform.encoders.engine import (
    Forward,
    Model,
    eager_forward,
    from_pixels,
    normalize,
    scale_batch,
)
from histo_platform.encoders.folded_xcit import FoldedXcit, Recipe, can_fold

log = logging.getLogger(__name__)

CUDA_BATCH_SIZE = 512
APPLE_BATCH_SIZE = 32
# Generous for encoders of up to ViT-L's size; larger ones are caught by `InPieces`.
WORKING_BYTES_PER_PIXEL = 160
# Compiling takes of the order of ten seconds, and should about halve a tile's 0.1 ms. Counted in
# parameters x pixels, this is 200,000 tiles of 224 px through XCiT-S12.
WORK_THAT_REPAYS_COMPILING = 200_000 * 26e6 * 224**2


def repays_compiling(parameters: int, height: int, width: int, tiles: int) -> bool:
    return tiles * parameters * height * width >= WORK_THAT_REPAYS_COMPILING


def fitting_batch_size(free_bytes: int, height: int, width: int) -> int:
    """A power of two that leaves half of the free memory alone."""
    fits = free_bytes // (2 * WORKING_BYTES_PER_PIXEL * height * width)
    most = max(1, min(fits, scale_batch(CUDA_BATCH_SIZE, height, width), 4 * CUDA_BATCH_SIZE))
    return 1 << most.bit_length() - 1


def cuda_variants(
    network: Any, device: str, height: int, width: int, half: bool, compiled: bool
) -> Iterator[Variant]:
    def variant(description: str, make: Callable[[], Model], graph: bool = True) -> Variant:
        def build() -> tuple[Forward, int]:
            release_memory()  # Of any variant that failed.
            model = make()
            size = fitting_batch_size(torch.cuda.mem_get_info(device)[0], height, width)
            while True:
                try:
                    return Ring(model, device, (size, height, width), graph), size
                except RuntimeError as error:
                    if size == 1 or not is_out_of_memory(error):
                        raise
                release_memory()  # Out here, where the exception has let go of the failed ring.
                size //= 2
                log.warning("The GPU ran out of memory; trying batches of %d", size)

        return Variant(description, build)

    def in_half(kernels: bool = False) -> Any:
        if not can_fold(network):
            return on_device(network, device, torch.float16)
        recipe = Recipe(torch.float16, torch.float16, input_channels=8)
        if kernels:
            from histo_platform.encoders.cuda_kernels import GeluInProduct, cross_covariance

            recipe = replace(recipe, attention=cross_covariance, linear=GeluInProduct)
        return FoldedXcit(network, height, width, recipe).to(device)

    def plain(dtype: torch.dtype) -> Model:
        return from_pixels(on_device(network, device, dtype), dtype)

    if half and _is_faster_in_half(device):
        if compiled and can_fold(network):
            yield variant("float16, compiled, fused kernels", lambda: _compile(in_half(True)))
        if compiled:
            yield variant("float16, compiled", lambda: _compile(in_half()))
        yield variant("float16, CUDA graph", lambda: from_pixels(in_half(), torch.float16))
        yield variant("float16", lambda: plain(torch.float16), graph=False)
    yield variant("float32", lambda: _without_tf32(plain(torch.float32)), graph=False)


def apple_variants(network: Any, height: int, width: int, half: bool) -> Iterator[Variant]:
    batch_size = scale_batch(APPLE_BATCH_SIZE, height, width)

    def build(dtype: torch.dtype) -> tuple[Forward, int]:
        model = from_pixels(copy.deepcopy(network).to("mps", dtype), dtype)
        return eager_forward(model, "mps", batch_size), batch_size

    if half:
        yield Variant("float16", lambda: build(torch.float16))
    yield Variant("float32", lambda: build(torch.float32))


def on_device(network: Any, device: str, dtype: torch.dtype) -> Any:
    return copy.deepcopy(network).to(device, dtype, memory_format=torch.channels_last)


def _is_faster_in_half(device: str) -> bool:
    """True from Volta on."""
    try:
        return torch.cuda.get_device_capability(device) >= (7, 0)
    except Exception as error:  # Asking starts the driver, which fails in its own ways.
        log.warning("Not using float16: %s does not answer (%s)", device, summarize_error(error))
        return False


def _compile(network: Any) -> Model:
    """Block by block where there are blocks: they are alike, so one compilation serves all."""
    for part in getattr(network, "blocks", [network]):
        part.compile(dynamic=False)
    if isinstance(network, FoldedXcit):
        for method in ("embed_patches", "summarize"):
            setattr(network, method, torch.compile(getattr(network, method), dynamic=False))
    scale = torch.compile(normalize, dynamic=False)
    return lambda pixels, affine: network(scale(pixels, affine, torch.float16))


def _without_tf32(model: Model) -> Model:
    """cuDNN would otherwise round a convolution's float32 input to 10 bits."""

    def exact(pixels: Tensor, affine: Tensor) -> Tensor:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return model(pixels, affine)

    return exact
