"""A plain vision transformer rearranged for a CPU, as `folded_xcit` rearranges XCiT."""

from typing import Any

import torch
from timm.layers import Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from histo_platform.encoders.folded_xcit import Recipe
from histo_platform.encoders.layers import Norm, scaled


def is_plain_vit(network: Any) -> bool:
    if type(network) is not VisionTransformer:
        return False
    block: Any = network.blocks[0]
    return (
        type(block) is Block
        and type(block.mlp) is Mlp
        and type(block.mlp.act) is nn.GELU
        and isinstance(block.norm1, nn.LayerNorm)
        and "attn.qkv.bias" in block.state_dict()
        and [n for n, m in block.attn.named_children() if [*m.parameters()]] == ["qkv", "proj"]
    )


class FoldedVit:
    """Only the blocks' products are in the recipe's precision; patches are embedded in float32."""

    def __init__(self, network: Any, recipe: Recipe) -> None:
        self._network, self._recipe = network, recipe
        self._blocks = [_FoldedBlock(block, recipe) for block in network.blocks]
        self._class_token_only = network.global_pool == "token" and network.attn_pool is None

    def __call__(self, images: Tensor) -> Tensor:
        x = self.tokens(images, len(self._blocks), self._class_token_only)
        return self._network.forward_head(self._network.norm(x))

    def tokens(self, images: Tensor, depth: int, class_token_only: bool = False) -> Tensor:
        """What the first `depth` blocks make of normalised images: (n, tokens, dim)."""
        network, add_and_norm = self._network, self._recipe.add_and_norm
        x = network.norm_pre(network._pos_embed(network.patch_embed(images))).contiguous()
        update = torch.zeros_like(x, dtype=self._recipe.dtype)
        for block in self._blocks[:depth]:
            qkv = block.qkv(add_and_norm(x, update, block.attention_norm))
            queries, keys, values = qkv.unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
            if class_token_only and block is self._blocks[depth - 1]:
                x, queries = x[:, :1].contiguous(), queries[:, :, :1]
            attended = functional.scaled_dot_product_attention(queries, keys, values)
            update = block.project(attended.transpose(1, 2).flatten(2))
            update = block.narrow(block.widen(add_and_norm(x, update, block.mlp_norm)))
        return x + update


class _FoldedBlock:
    def __init__(self, block: Any, recipe: Recipe) -> None:
        attention, mlp, dtype = block.attn, block.mlp, recipe.dtype
        unscaled = torch.ones_like(block.norm1.weight)
        first, second = (getattr(scale, "gamma", unscaled) for scale in (block.ls1, block.ls2))
        self.heads = attention.num_heads
        self.attention_norm = Norm(block.norm1, recipe.sum_dtype)
        self.qkv = recipe.linear(attention.qkv.weight, attention.qkv.bias, dtype)
        self.project = recipe.linear(*scaled(attention.proj, first), dtype)
        self.mlp_norm = Norm(block.norm2, recipe.sum_dtype)
        self.widen = recipe.linear(mlp.fc1.weight, mlp.fc1.bias, dtype, gelu=True)
        self.narrow = recipe.linear(*scaled(mlp.fc2, second), dtype)
