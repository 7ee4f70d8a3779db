"""Ways of running a network on a CPU, fastest first."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from histo_platform.encoders.devices import has_native_bfloat16
from histo_platform.encoders.engine import Forward, eager_forward, from_pixels
from histo_platform.encoders.probe import Variant


def cpu_variants(network: Any, height: int, width: int, half: bool) -> Iterator[Variant]:
    batch_size = max(1, 4 * 224 * 224 // (height * width))

    def eager(dtype: torch.dtype) -> tuple[Forward, int]:
        converted = copy.deepcopy(network).to(dtype=dtype, memory_format=torch.channels_last)
        return eager_forward(from_pixels(converted, dtype), "cpu", batch_size), batch_size

    if half and has_native_bfloat16():
        yield Variant("bfloat16", lambda: eager(torch.bfloat16))
    yield Variant("float32", lambda: eager(torch.float32))
