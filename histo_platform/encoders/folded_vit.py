"""A vision transformer rearranged for inference, as `folded_xcit` rearranges XCiT.

Layer scales are folded into the weights before them, and activations into the products.
"""

import copy
from functools import partial
from typing import Any

import torch
from timm.layers import GELU, Attention, GluMlp, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from histo_platform.encoders.folded_xcit import Recipe
from histo_platform.encoders.layers import Norm, scaled


def is_plain_vit(network: Any) -> bool:
    """Whether this is a ViT that can be folded: with plain attention, and GELU or SwiGLU."""
    if type(network) is not VisionTransformer or type(network.blocks[0]) is not Block:
        return False
    block: Any = network.blocks[0]
    attention, mlp = block.attn, block.mlp
    has_gelu = type(mlp) is Mlp and type(mlp.act) in (nn.GELU, GELU)
    has_swiglu = type(mlp) is GluMlp and type(mlp.act) is nn.SiLU and not mlp.gate_last
    return (
        (has_gelu or has_swiglu)
        and type(mlp.norm) is nn.Identity
        and isinstance(block.norm1, nn.LayerNorm)
        and type(attention) is Attention
        and attention.qkv.bias is not None
        and [n for n, m in attention.named_children() if [*m.parameters()]] == ["qkv", "proj"]
    )


def reads_only_class_token(network: Any) -> bool:
    """Whether a ViT's embedding needs no patch token from its last block."""
    return network.global_pool == "token" and network.attn_pool is None


class FoldedVit(nn.Module):
    """Only the blocks' products are in the recipe's `dtype`; all else is in its `sum_dtype`."""

    def __init__(self, network: Any, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        without_blocks = copy.deepcopy(network, {id(network.blocks): nn.Identity()})
        self.ends: Any = without_blocks.to(recipe.sum_dtype)
        self.blocks = nn.ModuleList(_FoldedBlock(block, recipe) for block in network.blocks)
        self._class_token_only = reads_only_class_token(network)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised (n, 3, height, width) -> (n, dim)."""
        x = self.tokens(images, len(self.blocks), self._class_token_only)
        return self.ends.forward_head(self.ends.norm(x))

    def tokens(self, images: Tensor, depth: int, class_token_only: bool = False) -> Tensor:
        """Return what the first `depth` blocks make of normalised images: (n, tokens, dim)."""
        patches = self.ends.patch_embed(images.to(self.recipe.sum_dtype))
        x = self.ends.norm_pre(self.ends._pos_embed(patches)).contiguous()
        update = torch.zeros_like(x, dtype=self.recipe.dtype)
        for number, block in enumerate(list(self.blocks)[:depth], start=1):
            update = block(x, update, class_token_only and number == depth)
        return x[:, : update.shape[1]] + update


class _FoldedBlock(nn.Module):
    def __init__(self, block: Any, recipe: Recipe) -> None:
        super().__init__()
        attention, mlp, dtype = block.attn, block.mlp, recipe.dtype
        unscaled = torch.ones_like(block.norm1.weight)
        first, second = (getattr(scale, "gamma", unscaled) for scale in (block.ls1, block.ls2))
        self.heads, self.add_and_norm = attention.num_heads, recipe.add_and_norm
        self.attend = recipe.token_attention
        self.attention_norm = Norm(block.norm1, recipe.sum_dtype)
        # The keys' bias adds the same to all of a query's scores, which the softmax ignores.
        # It can be large, and would leave fewer bits for the differences between the keys.
        bias = attention.qkv.bias.clone()
        bias.chunk(3)[1].zero_()
        self.qkv = recipe.linear(attention.qkv.weight, bias, dtype)
        self.project = recipe.linear(*scaled(attention.proj, first), dtype)
        self.mlp_norm = Norm(block.norm2, recipe.sum_dtype)
        widen = recipe.gated_linear if type(mlp) is GluMlp else partial(recipe.linear, gelu=True)
        self.widen = widen(mlp.fc1.weight, mlp.fc1.bias, dtype)
        self.narrow = recipe.linear(*scaled(mlp.fc2, second), dtype)

    def forward(self, x: Tensor, update: Tensor, class_token_only: bool) -> Tensor:
        """The block's input is `x + update`; its output is `x`, added to in place, plus the result.

        With `class_token_only`, the result is for the first token alone.
        """
        qkv = self.qkv(self.add_and_norm(x, update, self.attention_norm))
        queries, keys, values = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if class_token_only:
            queries = queries[:, :, :1]
        update = self.project(self.attend(queries, keys, values).transpose(1, 2).flatten(2))
        if not class_token_only:
            return self.narrow(self.widen(self.add_and_norm(x, update, self.mlp_norm)))
        normed = self.mlp_norm(x[:, :1].add_(update))
        return self.narrow(self.widen(normed))
