"""Folded XCiT on a CPU with bfloat16: oneDNN's matrix products, and our kernels between them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from histo_platform.encoders import cpu_kernels as kernels
from histo_platform.encoders.folded_xcit import FoldedXcit, Recipe
from histo_platform.encoders.layers import (
    PackedConvolution,
    PackedLinear,
    batch_norm_affine,
    scaled,
)


class FusedXcit:
    def __init__(self, network: Any, height: int, width: int) -> None:
        kernels.library()
        recipe = Recipe(torch.bfloat16, torch.float32, PackedLinear, PackedConvolution)
        self._folded: Any = FoldedXcit(network, height, width, recipe)
        convolution, norm = network.patch_embed.proj[0]
        scale, shift = batch_norm_affine(norm)
        taps = scaled(convolution, scale)[0].permute(0, 2, 3, 1).flatten(1)
        self._first = PackedLinear(functional.pad(taps, (0, 32 - 27)), shift, torch.bfloat16)
        self._local_weights = [_local_weights(block) for block in network.blocks]

    def __call__(self, pixels: Tensor, affine: Tensor) -> Tensor:
        folded = self._folded
        update = self._first(kernels.first_patches(pixels, affine))
        for convolution in list(folded.stem)[1:]:
            update = convolution(kernels.gelu_(update).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        # Each kernel adds the product before it to the running sum, and prepares the next's input.
        x = folded.position.repeat(len(pixels), 1, 1, 1)
        for block, local_weights in zip(folded.blocks, self._local_weights, strict=True):
            qkv = block.qkv(kernels.add_and_standardize_(x, update, block.eps))
            update = block.project(kernels.cross_covariance(qkv.flatten(1, -2), block.temperature))
            wide = block.widen(kernels.interact_locally_(x, update, local_weights, block.eps))
            update = block.narrow(kernels.gelu_(wide))
        return folded.summarize(x.add_(update.view(x.shape)))


def _local_weights(block: Any) -> Tensor:
    """float32 (24, dim), in the order that cpu_kernels.c lists."""
    local = block.local_mp
    second, second_bias = scaled(local.conv2, block.gamma3)
    return torch.stack(
        [
            *(block.norm3.weight, block.norm3.bias),
            *(*local.conv1.weight.flatten(1).T, local.conv1.bias),
            *batch_norm_affine(local.bn),
            *(*second.flatten(1).T, second_bias),
        ]
    )
