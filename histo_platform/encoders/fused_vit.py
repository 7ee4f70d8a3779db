"""A plain vision transformer on a CPU with bfloat16, arranged as `fused_xcit` arranges XCiT."""

from typing import Any

import torch
from timm.layers import Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from histo_platform.encoders import cpu_kernels as kernels
from histo_platform.encoders.engine import normalize
from histo_platform.encoders.layers import PackedLinear, after_norm, scaled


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


class FusedVit:
    def __init__(self, network: Any) -> None:
        kernels.library()
        self._network = network
        self._blocks = [_FusedBlock(block) for block in network.blocks]
        self._class_token_only = network.global_pool == "token" and network.attn_pool is None

    def __call__(self, pixels: Tensor, affine: Tensor) -> Tensor:
        network = self._network
        # The patches are embedded in float32, which is cheap and where rounding hurts most.
        x = network.patch_embed(normalize(pixels, affine, torch.float32))
        x = network.norm_pre(network._pos_embed(x)).contiguous()
        update = torch.zeros_like(x, dtype=torch.bfloat16)
        for block in self._blocks:
            qkv = block.qkv(kernels.add_and_standardize_(x, update, block.eps))
            queries, keys, values = qkv.unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
            if self._class_token_only and block is self._blocks[-1]:
                x, queries = x[:, :1].contiguous(), queries[:, :, :1]
            attended = functional.scaled_dot_product_attention(queries, keys, values)
            update = block.project(attended.transpose(1, 2).flatten(2))
            wide = block.widen(kernels.add_and_standardize_(x, update, block.eps))
            update = block.narrow(kernels.gelu_(wide))
        return network.forward_head(network.norm(x + update))


class _FusedBlock:
    def __init__(self, block: Any) -> None:
        unscaled = torch.ones_like(block.norm1.weight)
        first, second = (getattr(scale, "gamma", unscaled) for scale in (block.ls1, block.ls2))
        self.heads, self.eps = block.attn.num_heads, block.norm1.eps
        self.qkv = PackedLinear(*after_norm(block.norm1, block.attn.qkv), torch.bfloat16)
        self.project = PackedLinear(*scaled(block.attn.proj, first), torch.bfloat16)
        self.widen = PackedLinear(*after_norm(block.norm2, block.mlp.fc1), torch.bfloat16)
        self.narrow = PackedLinear(*scaled(block.mlp.fc2, second), torch.bfloat16)
