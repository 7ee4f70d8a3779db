import pytest
import torch
from torch.nn import functional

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


@pytest.mark.parametrize("queries", [1, 197])
@pytest.mark.parametrize("offset", [-8, 0, 8])
def test_attention_matches_torch_for_scores_far_from_zero(queries, offset):
    # Small whole numbers, so that bfloat16 holds each score exactly.
    query, key = (random(2, 3, n, 16).round().clamp(-1, 1) for n in (queries, 197))
    query[..., 0], key[..., 0] = 28, offset
    query[0, 0, 0, 1], key[0, 0, 5, 1] = 2**12, 2  # One score far above the others.
    query[1, 2, 0, 3] = torch.nan
    inputs = [tensor.bfloat16() for tensor in (query, key, 1 + random(2, 3, 197, 16))]
    expected = functional.scaled_dot_product_attention(*(tensor.double() for tensor in inputs))
    found = cpu_kernels.attend(*inputs).double()
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=2**-7, equal_nan=True)
