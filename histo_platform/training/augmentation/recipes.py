"""How training images are varied when a classifier is fine-tuned."""

import numpy as np
from torch import Tensor

from histo_platform.training.augmentation.geometry import warp
from histo_platform.training.augmentation.stains import restain
from histo_platform.training.augmentation.strong import strong_augment

MOST_ZOOM = 1.8


def augment(images: Tensor, recipe: str, random: np.random.Generator) -> Tensor:
    """`recipe` is one of `Experiment.augment`."""
    if recipe == "robust":
        return strong_augment(restain(warp(images, random, MOST_ZOOM), random), random)
    images = warp(images, random)
    return strong_augment(images, random) if recipe == "paper" else images
