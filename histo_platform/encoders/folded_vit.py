"""A plain vision transformer rearranged for a CPU, as `folded_xcit` rearranges XCiT."""

from typing import Any

import torch
from timm.layers import Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from histo_platform.encoders.layers import PackedLinear, after_norm, scaled, standardize


def is_plain_vit(network: Any) -> bool:
    if type(network) is not VisionTransformer:
        return False
    block: Any = network.blocks[0]
    return (
        type(block) is Block
        and type(block.mlp) is Mlp
        and type(block.mlp.act) is nn.GELU
        and isinstance(block.norm1, nn.LayerNorm)
        and block.attn.qkv.bias is not None
        and [n for n, m in block.attn.named_children() if [*m.parameters()]] == ["qkv", "proj"]
    )


class FoldedVit:
    """Only the blocks' products are in `dtype`. The patches are embedded in float32."""

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        self._network, self._dtype = network, dtype
        self._blocks = [_FoldedBlock(block, dtype) for block in network.blocks]
        self._class_token_only = network.global_pool == "token" and network.attn_pool is None

    def __call__(self, images: Tensor) -> Tensor:
        network = self._network
        x = network.norm_pre(network._pos_embed(network.patch_embed(images)))
        for block in self._blocks:
            qkv = block.qkv(standardize(x, self._dtype, block.eps))
            queries, keys, values = qkv.unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
            if self._class_token_only and block is self._blocks[-1]:
                x, queries = x[:, :1].clone(), queries[:, :, :1]
            attended = functional.scaled_dot_product_attention(queries, keys, values)
            x += block.project(attended.transpose(1, 2).flatten(2))
            x += block.narrow(block.widen(standardize(x, self._dtype, block.eps)))
        return network.forward_head(network.norm(x))


class _FoldedBlock:
    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        unscaled = torch.ones_like(block.norm1.weight)
        first, second = (getattr(scale, "gamma", unscaled) for scale in (block.ls1, block.ls2))
        self.heads, self.eps = block.attn.num_heads, block.norm1.eps
        self.qkv = PackedLinear(*after_norm(block.norm1, block.attn.qkv), dtype)
        self.project = PackedLinear(*scaled(block.attn.proj, first), dtype)
        self.widen = PackedLinear(*after_norm(block.norm2, block.mlp.fc1), dtype, gelu=True)
        self.narrow = PackedLinear(*scaled(block.mlp.fc2, second), dtype)
