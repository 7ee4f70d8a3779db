import pytest
import torch
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer

from histo_platform.encoders.agreement import cosines
from histo_platform.encoders.cpu import cpu_recipe
from histo_platform.encoders.devices import has_native_bfloat16
from histo_platform.encoders.folded_vit import FoldedVit
from histo_platform.encoders.layers import PackedLinear


@pytest.mark.parametrize("mlp", [{}, {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}])
def test_a_large_bias_of_the_keys_costs_no_precision(mlp):
    torch.manual_seed(0)
    network = VisionTransformer(64, embed_dim=128, depth=2, num_heads=2, num_classes=0, **mlp)
    network.eval().requires_grad_(False)
    for block in network.blocks:
        block.attn.qkv.weight *= 5
        block.attn.qkv.bias[128:256] = 200
    images = torch.randn(4, 3, 64, 64)
    recipe = cpu_recipe(torch.bfloat16, kernels=has_native_bfloat16())
    found = FoldedVit(network, recipe)(images)
    assert cosines(found.numpy(), network(images).numpy()).min() > 0.9995


@pytest.mark.skipif(not has_native_bfloat16(), reason="needs a CPU with bfloat16")
def test_a_packed_layer_does_not_round_its_bias():
    layer = PackedLinear(-torch.eye(64), torch.full((64,), 256.25), torch.bfloat16)
    assert (layer(torch.full((4, 64), 256.0)) == 0.25).all()
