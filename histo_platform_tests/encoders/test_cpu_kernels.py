import torch

from histo_platform.encoders import cpu_kernels, folded_xcit
from histo_platform.encoders.layers import Norm


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_adding_and_norming_rounds_once_and_keeps_what_is_not_finite():
    plain = torch.nn.LayerNorm(100).requires_grad_(False)
    plain.load_state_dict({"weight": random(100), "bias": random(1, 100)[0]})
    x, update = 50 + random(2, 7, 100), random(14, 100).bfloat16()
    update[3, 5] = torch.inf
    total = x + update.view(x.shape)
    found = cpu_kernels.add_and_norm(x, update, Norm(plain, torch.float32))
    assert torch.equal(x, total)
    torch.testing.assert_close(found.float(), plain(total), rtol=2**-8, atol=1e-4, equal_nan=True)


def test_channel_lengths_match_torch():
    qkv = random(2, 19, 3 * 50).bfloat16()
    torch.testing.assert_close(cpu_kernels.channel_lengths(qkv), folded_xcit.channel_lengths(qkv))
