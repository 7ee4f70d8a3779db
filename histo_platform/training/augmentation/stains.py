"""What another laboratory's H&E might look like: other amounts of each stain, in other hues."""

import numpy as np
import torch
from torch import Tensor

from histo_platform.training.precision import upload

STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
"""Optical densities in red, green and blue of haematoxylin, eosin and DAB (Ruifrok and Johnston,
2001). The third only takes up what the first two leave."""
MOST_AMOUNT = 2.0
HUE_SPREAD = 0.12
MOST_TINT = 0.08


def restain(images: Tensor, random: np.random.Generator) -> Tensor:
    count = len(images)
    hues = np.abs(STAINS + random.normal(0, HUE_SPREAD, (count, 3, 3)))
    hues /= np.linalg.norm(hues, axis=2, keepdims=True)
    # The stains' amounts go together in part, as they do with a section's thickness.
    amounts = MOST_AMOUNT ** (
        random.uniform(-0.5, 0.5, (count, 1, 1)) + random.uniform(-0.6, 0.6, (count, 3, 1))
    )
    mixing = upload(np.linalg.inv(STAINS) @ (amounts * hues), images.device)
    glass = upload(random.uniform(-MOST_TINT, MOST_TINT, (count, 3, 1)), images.device)
    logs = images.clamp_min(1 / 255).log_().flatten(2)
    return torch.baddbmm(glass, mixing.mT, logs).exp_().clamp_(0, 1).view_as(images)
