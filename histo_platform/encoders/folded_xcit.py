"""XCiT rearranged for inference: the same function as timm's, in fewer and larger steps.

Batch norms and layer scales are folded into neighbouring weights, the position encoding is computed
once, and tokens stay (n, rows, columns, dim) throughout, so that nothing is transposed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from timm.models.xcit import Xcit
from torch import Tensor, nn
from torch.nn import functional

from histo_platform.encoders.layers import (
    AddAndNorm,
    Convolution,
    GatedLinear,
    Linear,
    Norm,
    add_and_norm,
    batch_norm_affine,
    scaled,
)

# The least length that a query or key is divided by, as in `functional.normalize`.
LEAST_LENGTH = 1e-12


def channel_lengths(qkv: Tensor) -> Tensor:
    """Of the queries and keys, over all tokens: (n, tokens, 3 * dim) -> float32 (n, 2 * dim)."""
    return torch.linalg.vector_norm(qkv[..., : 2 * qkv.shape[2] // 3], dim=1, dtype=torch.float32)


def cross_covariance(
    qkv: Tensor, temperature: Tensor, measure: Callable[[Tensor], Tensor] = channel_lengths
) -> Tensor:
    """Attention between channels: (n, tokens, 3 * dim) and (heads,) -> (n, tokens, dim)."""
    heads = len(temperature)
    by_head = qkv.unflatten(2, (3, heads, -1))
    queries, keys, values = by_head.permute(2, 0, 3, 1, 4).contiguous()
    lengths = measure(qkv).view(len(qkv), 2, heads, -1)
    query_scale, key_scale = lengths.clamp_min(LEAST_LENGTH).reciprocal().unbind(1)
    if qkv.dtype == torch.float16:  # Whose range is too narrow for the raw product.
        queries = (queries * query_scale[..., None, :]).half()
        query_scale = torch.ones_like(query_scale)
    # Scaling the small product spares a pass over all the queries and keys.
    scores = (queries.mT @ keys) * (query_scale * temperature[:, None])[..., None]
    weights = scores.mul_(key_scale[..., None, :]).softmax(-1).to(qkv.dtype)
    return (values @ weights.mT).transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class Recipe:
    """What a folded network is built from, which depends on the device."""

    dtype: torch.dtype
    """Of the matrix products."""
    sum_dtype: torch.dtype
    """Of the running sum that passes from block to block."""
    linear: type[Linear] = Linear
    convolution: type[Convolution] = Convolution
    attention: Callable[[Tensor, Tensor], Tensor] = cross_covariance
    """XCiT's, between channels."""
    token_attention: Callable[..., Tensor] = functional.scaled_dot_product_attention
    """A ViT's, between tokens."""
    add_and_norm: AddAndNorm = add_and_norm
    gated_linear: Callable[[Tensor, Tensor, torch.dtype], nn.Module] = GatedLinear
    input_channels: int = 3
    """Red, green and blue are padded with zeros to this many; tensor cores want 8."""


def can_fold(network: Any) -> bool:
    """Whether a network is an XCiT whose layers can be folded together."""
    return (
        type(network) is Xcit
        and network.global_pool == "token"
        and network.pos_embed is not None
        and type(network.get_submodule("blocks.0.mlp.act")) is nn.GELU
    )


class FoldedXcit(nn.Module):
    position: Tensor
    class_token: Tensor

    def __init__(self, network: Any, height: int, width: int, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.stem = nn.Sequential()
        stem = network.patch_embed.proj[::2]
        for number, (convolution, norm) in enumerate(stem, start=1):
            scale, shift = batch_norm_affine(norm)
            weight, _ = scaled(convolution, scale)
            if number == 1:
                weight = functional.pad(weight, (0, 0, 0, 0, 0, recipe.input_channels - 3))
            self.stem.append(recipe.convolution(weight, shift, recipe.dtype, number < len(stem)))
            height, width = (height + 1) // 2, (width + 1) // 2
        position = network.pos_embed(1, height, width).permute(0, 2, 3, 1).contiguous()
        self.register_buffer("position", position.to(recipe.sum_dtype))
        self.register_buffer("class_token", network.cls_token[0].to(recipe.sum_dtype))
        self.blocks = nn.ModuleList(Block(block, recipe) for block in network.blocks)
        self.class_blocks = nn.ModuleList(ClassBlock(b, recipe) for b in network.cls_attn_blocks)
        self.norm = Norm(network.norm, recipe.sum_dtype)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised (n, 3, height, width) -> (n, dim)."""
        return self.summarize(*self._through_blocks(images, len(self.blocks)))

    def tokens(self, images: Tensor, depth: int) -> Tensor:
        """What the first `depth` blocks make of normalised images: (n, tokens, dim)."""
        return torch.add(*self._through_blocks(images, depth)).flatten(1, 2)

    def _through_blocks(self, images: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        x, update = self.embed_patches(images)
        for block in list(self.blocks)[:depth]:
            update = block(x, update)
        return x, update

    def embed_patches(self, images: Tensor) -> tuple[Tensor, Tensor]:
        padded = functional.pad(images.permute(0, 2, 3, 1), (0, self.recipe.input_channels - 3))
        patches = self.stem(padded.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()
        return self.position.repeat(len(images), 1, 1, 1), patches

    def summarize(self, x: Tensor, update: Tensor) -> Tensor:
        patches = (x + update).flatten(1, 2)
        summary = self.class_token.expand(len(patches), -1)
        for number, block in enumerate(self.class_blocks, start=1):
            summary, patches = block(summary, patches, number < len(self.class_blocks))
        return self.norm(summary)


class Block(nn.Module):
    temperature: Tensor
    local_scale: Tensor
    local_shift: Tensor

    def __init__(self, block: Any, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        dtype, local = recipe.dtype, block.local_mp
        self.attention_norm = Norm(block.norm1, recipe.sum_dtype)
        self.qkv = recipe.linear(block.attn.qkv.weight, block.attn.qkv.bias, dtype)
        self.register_buffer("temperature", block.attn.temperature.flatten())
        self.project = recipe.linear(*scaled(block.attn.proj, block.gamma1), dtype)
        self.local_norm = Norm(block.norm3, recipe.sum_dtype)
        # This one cannot be folded: the next convolution pads with zeros after its shift.
        scale, shift = batch_norm_affine(local.bn)
        self.register_buffer("local_scale", scale[:, None, None].to(dtype))
        self.register_buffer("local_shift", shift[:, None, None].to(dtype))
        self.local_in = recipe.convolution(local.conv1.weight, local.conv1.bias, dtype, gelu=True)
        self.local_out = recipe.convolution(*scaled(local.conv2, block.gamma3), dtype)
        self.mlp_norm = Norm(block.norm2, recipe.sum_dtype)
        self.widen = recipe.linear(block.mlp.fc1.weight, block.mlp.fc1.bias, dtype, gelu=True)
        self.narrow = recipe.linear(*scaled(block.mlp.fc2, block.gamma2), dtype)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        """The block's input is `x + update`; its output is `x`, added to in place, plus the result.

        Leaving the last addition to the next block lets it share a pass with that block's norm.
        """
        add_and_norm = self.recipe.add_and_norm
        qkv = self.qkv(add_and_norm(x, update, self.attention_norm)).flatten(1, 2)
        update = self.project(self.recipe.attention(qkv, self.temperature))
        local = self.local_in(add_and_norm(x, update, self.local_norm).permute(0, 3, 1, 2))
        local = self.local_out(torch.addcmul(self.local_shift, local, self.local_scale))
        return self.narrow(self.widen(add_and_norm(x, local.permute(0, 2, 3, 1), self.mlp_norm)))


class ClassBlock(nn.Module):
    """Class attention without projecting the patches.

    With one query, it is cheaper to carry that query back through the keys' weights, and to
    project the weighted mean of the patches afterwards.
    """

    key_weight: Tensor
    value_weight: Tensor
    value_bias: Tensor
    patch_scale: Tensor

    def __init__(self, block: Any, recipe: Recipe) -> None:
        super().__init__()
        attention, dtype, sum_dtype = block.attn, recipe.dtype, recipe.sum_dtype
        self.norms_patches = block.tokens_norm
        self.norm_in, self.norm_out = Norm(block.norm1, sum_dtype), Norm(block.norm2, sum_dtype)
        self.query = recipe.linear(attention.q.weight, attention.q.bias, dtype)
        by_head = (attention.num_heads, -1, len(block.gamma1))
        # The keys' bias adds the same to every score, which the softmax ignores.
        keys = attention.k.weight.view(by_head) * attention.scale
        self.register_buffer("key_weight", keys.to(sum_dtype))
        self.register_buffer("value_weight", attention.v.weight.view(by_head).to(sum_dtype))
        self.register_buffer("value_bias", attention.v.bias.to(sum_dtype))
        self.register_buffer("patch_scale", block.gamma1.to(sum_dtype))
        self.project = recipe.linear(*scaled(attention.proj, block.gamma1), dtype)
        self.widen = recipe.linear(block.mlp.fc1.weight, block.mlp.fc1.bias, dtype, gelu=True)
        self.narrow = recipe.linear(*scaled(block.mlp.fc2, block.gamma2), dtype)

    def forward(self, summary: Tensor, patches: Tensor, more: bool) -> tuple[Tensor, Tensor]:
        """(n, dim) and (n, tokens, dim). The patches are updated only if `more` blocks follow."""
        own, others = self.norm_in(summary)[:, None], self.norm_in(patches)
        query = self.query(own).to(own.dtype).view(len(own), len(self.key_weight), -1)
        query = torch.einsum("nhc,hcd->nhd", query, self.key_weight)
        weights = torch.cat([query @ own.mT, query @ others.mT], dim=2).softmax(2)
        mean = weights[..., :1] * own + weights[..., 1:] @ others
        value = torch.einsum("nhd,hcd->nhc", mean, self.value_weight).flatten(1) + self.value_bias
        summary = self.norm_out(summary + self.project(value))
        summary = summary + self.narrow(self.widen(summary))
        if more:
            patches = torch.addcmul(patches, others, self.patch_scale)
            # The published architecture adds the patches to themselves here.
            patches = 2 * (self.norm_out(patches) if self.norms_patches else patches)
        return summary, patches
