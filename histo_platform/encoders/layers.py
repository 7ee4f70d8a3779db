"""Linear and convolution layers for inference, from weights that have been folded."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class Layer(nn.Module):
    """Computes, and answers, in its weight's precision; with `gelu`, the activation too."""

    weight: Tensor
    bias: Tensor
    bias_dtype: torch.dtype | None = None
    """If not the weight's. In bfloat16, rounding the biases causes half of a ViT's error."""

    def __init__(
        self, weight: Tensor, bias: Tensor, dtype: torch.dtype, gelu: bool = False
    ) -> None:
        super().__init__()
        self.register_buffer("weight", self.arrange(weight.to(dtype)))
        self.register_buffer("bias", bias.to(self.bias_dtype or dtype))
        self.gelu = gelu

    def arrange(self, weight: Tensor) -> Tensor:
        return weight

    def activate(self, x: Tensor) -> Tensor:
        return functional.gelu(x) if self.gelu else x

    def post_op(self) -> tuple[str, list[float], str]:
        """The activation, in the form that has oneDNN apply it while writing the product."""
        return ("gelu", [], "none") if self.gelu else ("none", [], "")


class Linear(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return self.activate(functional.linear(x.to(self.weight.dtype), self.weight, self.bias))


class PackedLinear(Linear):
    """On a CPU, with the weight laid out once for oneDNN instead of on every call.

    In float32 this also avoids MKL, which does not use an AMD core's AVX-512.
    """

    bias_dtype = torch.float32

    def arrange(self, weight: Tensor) -> Tensor:
        usual_rows = 8 * 196
        return torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, *self.post_op())


class GatedLinear(Linear):
    """SwiGLU: SiLU of the first half of the outputs, times the second half."""

    def activate(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return functional.silu(gate) * value


class PackedGatedLinear(nn.Module):
    """SwiGLU on a CPU. oneDNN applies SiLU while it writes the gate's product."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        halves = zip(weight.chunk(2), bias.chunk(2), strict=True)
        self.gate, self.value = (PackedLinear(*half, dtype) for half in halves)

    def forward(self, x: Tensor) -> Tensor:
        x, product = x.to(self.gate.weight.dtype), torch.ops.mkldnn._linear_pointwise
        return product(x, self.gate.weight, self.gate.bias, "swish", [], "").mul_(self.value(x))


class Convolution(Layer):
    """One of XCiT's two kinds, both 3 x 3 on channels-last images: depthwise, or of stride 2."""

    def arrange(self, weight: Tensor) -> Tensor:
        depthwise = weight.shape[1] == 1
        self.stride, self.groups = (1, len(weight)) if depthwise else (2, 1)
        return weight.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        x = functional.conv2d(x, self.weight, self.bias, self.stride, 1, 1, self.groups)
        return self.activate(x)


class PackedConvolution(Convolution):
    """As `PackedLinear` is to `Linear`. The first call packs, to suit its input."""

    bias_dtype = torch.float32
    packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        geometry = ([1, 1], [self.stride] * 2, [1, 1], self.groups)
        if self.packed is None:
            pack = torch.ops.mkldnn._reorder_convolution_weight
            self.packed = pack(self.weight, *geometry, x.shape)
        return torch.ops.mkldnn._convolution_pointwise(
            x.to(self.weight.dtype), self.packed, self.bias, *geometry, *self.post_op()
        )


class Norm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, norm: nn.LayerNorm, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", norm.weight.detach().to(dtype))
        self.register_buffer("bias", norm.bias.detach().to(dtype))
        self.eps = norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


def add_and_norm(x: Tensor, update: Tensor, norm: Norm) -> Tensor:
    """Add a layer's output to the running sum, in place; returns the next layer's input."""
    x += update.reshape(x.shape)
    return norm(x.to(update.dtype))


def add_and_norm_unrounded(x: Tensor, update: Tensor, norm: Norm) -> Tensor:
    """As `add_and_norm`, but in the precision of `x`, whose values may be too large for float16."""
    x += update.reshape(x.shape)
    return norm(x)


AddAndNorm = Callable[[Tensor, Tensor, Norm], Tensor]


def batch_norm_affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The scale and shift, one a channel, that a trained batch norm amounts to."""
    assert norm.running_var is not None and norm.running_mean is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def scaled(layer: nn.Linear | nn.Conv2d, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Weight and bias of `layer` with each output channel multiplied by `scale`."""
    weight = layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1))
    return weight, torch.zeros_like(scale) if layer.bias is None else layer.bias * scale
