"""Ways of running a network on a CPU, fastest first."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from histo_platform.encoders.agreement import Variant
from histo_platform.encoders.devices import has_native_bfloat16
from histo_platform.encoders.engine import Model, eager_forward, from_pixels, scale_batch
from histo_platform.encoders.folded_vit import FoldedVit, is_plain_vit
from histo_platform.encoders.folded_xcit import FoldedXcit, Recipe, can_fold, cross_covariance
from histo_platform.encoders.layers import PackedConvolution, PackedGatedLinear, PackedLinear
from histo_platform.encoders.network import copy_network

# For each core: enough to spread the cost of fetching the weights and of calling each op.
BATCH_SIZE = 8
# In networks larger than ViT-B, fewer tiles do that, and a batch of 8 would take a minute.
PARAMETERS_OF_FULL_BATCH = 100e6
LEAST_BATCH_SIZE = 4
# A toy network would not win back the half second that loading the kernels takes.
LEAST_DIM_FOR_KERNELS = 128


def cpu_variants(network: Any, height: int, width: int, half: bool) -> Iterator[Variant]:
    """Yield the forms for a CPU. In bfloat16, sums and norms still stay in float32."""
    keep_freed_memory()
    share = min(1, PARAMETERS_OF_FULL_BATCH / (1 + sum(p.numel() for p in network.parameters())))
    batch_size = scale_batch(max(LEAST_BATCH_SIZE, round(BATCH_SIZE * share)), height, width)

    def variant(description: str, build: Callable[[], Model]) -> Variant:
        return Variant(description, lambda: (eager_forward(build(), "cpu", batch_size), batch_size))

    def folded(dtype: torch.dtype, kernels: bool = False) -> Model:
        recipe = cpu_recipe(dtype, kernels)
        if is_plain_vit(network):
            return from_pixels(FoldedVit(network, recipe), torch.float32)
        return from_pixels(FoldedXcit(network, height, width, recipe), dtype)

    foldable = can_fold(network) or is_plain_vit(network)
    form, build = ("folded", folded) if foldable else ("packed", partial(_packed, network))
    if half and has_native_bfloat16():
        if foldable and network.num_features >= LEAST_DIM_FOR_KERNELS:
            yield variant("bfloat16, fused kernels", partial(folded, torch.bfloat16, True))
        yield variant(f"bfloat16, {form}", partial(build, torch.bfloat16))
    if torch.backends.mkldnn.is_available() or foldable:
        yield variant(f"float32, {form}", partial(build, torch.float32))
    yield variant("float32", lambda: from_pixels(network, torch.float32))


def cpu_recipe(dtype: torch.dtype, kernels: bool) -> Recipe:
    """Return the layers to fold a network into. The kernels need bfloat16.

    Weights are packed for oneDNN only on CPUs that have bfloat16. On those with AVX2 alone, its
    products are a sixth slower than torch's usual ones, and its fused GELU slower still.
    """
    if not has_native_bfloat16():
        return Recipe(dtype, torch.float32)
    recipe = Recipe(
        dtype, torch.float32, PackedLinear, PackedConvolution, gated_linear=PackedGatedLinear
    )
    if not kernels:
        return recipe
    from histo_platform.encoders.cpu_kernels import add_and_norm, attend, channel_lengths

    attention = partial(cross_covariance, measure=channel_lengths)
    return replace(recipe, add_and_norm=add_and_norm, attention=attention, token_attention=attend)


def _packed(network: Any, dtype: torch.dtype) -> Model:
    """Lay out any network for oneDNN. Linear layers are packed where `cpu_recipe` packs them."""
    packed = copy_network(network).to(memory_format=torch.channels_last)
    for layer in packed.modules():
        if type(layer) is nn.Linear and has_native_bfloat16():
            bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
            # The layer itself stays, since some architectures reach for its weight.
            layer.forward = PackedLinear(layer.weight, bias, dtype).forward  # type: ignore

    def model(pixels: torch.Tensor, affine: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return from_pixels(packed, torch.float32)(pixels, affine)

    return model


def keep_freed_memory() -> None:
    """Stop glibc from handing each layer's output back to the system, only to fault it in again.

    It reuses blocks up to the size of the largest that it has seen freed, within 32 MiB.
    """
    np.empty(31 << 20, np.uint8)
