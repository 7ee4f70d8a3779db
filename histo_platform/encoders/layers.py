"""Linear and convolution layers for inference, from weights that have been folded."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Linear(nn.Module):
    """Computes, and answers, in the weight's precision."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", weight.to(dtype))
        self.register_buffer("bias", None if bias is None else bias.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight, self.bias)


class PackedLinear(Linear):
    """On a CPU, with the weight laid out once for oneDNN instead of on every call.

    In float32 this also avoids MKL, which leaves most of an AMD core idle.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, dtype)
        usual_rows = 784
        self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, usual_rows)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


class Convolution(nn.Module):
    """3 x 3 with a padding of 1, on channels-last images."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self, weight: Tensor, bias: Tensor, dtype: torch.dtype, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight.to(dtype, memory_format=torch.channels_last))
        self.register_buffer("bias", bias.to(dtype))
        self.stride, self.groups = stride, groups

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        return functional.conv2d(x, self.weight, self.bias, self.stride, 1, 1, self.groups)


class PackedConvolution(Convolution):
    """As `PackedLinear` is to `Linear`."""

    def __init__(
        self, weight: Tensor, bias: Tensor, dtype: torch.dtype, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__(weight, bias, dtype, stride, groups)
        self.geometry = ([1, 1], [stride, stride], [1, 1], groups)
        usual_input = [4, weight.shape[1] * groups, 56, 56]
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(
            self.weight, *self.geometry, usual_input
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(
            x.to(self.weight.dtype), self.weight, self.bias, *self.geometry, "none", [], ""
        )


def batch_norm_affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The scale and shift, one a channel, that a trained batch norm amounts to."""
    assert norm.running_var is not None and norm.running_mean is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def after_norm(norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Tensor, Tensor]:
    """Weight and bias of `linear` with the scale and shift of the norm before it taken in."""
    return linear.weight * norm.weight, linear.bias + linear.weight @ norm.bias


def scaled(layer: nn.Linear | nn.Conv2d, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Weight and bias of `layer` with each output channel multiplied by `scale`."""
    weight = layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1))
    return weight, torch.zeros_like(scale) if layer.bias is None else layer.bias * scale
