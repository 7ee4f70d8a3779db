import numpy as np
import pytest
import torch

from histo_platform.training.augmentation import geometry, operations, strong
from histo_platform.training.precision import upload_images
from histo_platform_tests.encoders.conftest import tiles_of


@pytest.fixture
def images():
    return upload_images(tiles_of(4, 32), "cpu")


def test_an_image_gets_two_three_or_four_distinct_operations_as_often_as_in_the_paper():
    drawn = strong.draw_operations(20_000, np.random.default_rng(0))
    counts = np.bincount(sum(drawn.values()), minlength=5) / 20_000
    assert counts == pytest.approx([0, 0, 0.5, 0.3, 0.2], abs=0.01)
    assert len(drawn) == 19
    assert [chosen.mean() for chosen in drawn.values()] == pytest.approx([2.7 / 19] * 19, abs=0.01)


@pytest.mark.parametrize("name", strong.RANGES)
def test_an_operation_changes_each_image_by_its_own_magnitude_alone(name, images):
    magnitudes = torch.linspace(*strong.RANGES[name], 4)

    def changed(batch):
        operation = strong._operation(name, images.device, np.random.default_rng(0))
        return operation(batch, magnitudes)

    together, beside_black = changed(images), changed(images * torch.eye(4)[1].view(4, 1, 1, 1))
    assert together.min() >= 0 and together.max() <= 1
    assert torch.isfinite(beside_black).all()
    assert torch.allclose(together[1], beside_black[1], atol=1e-5)
    assert not torch.allclose(together, images, atol=1e-2)


@pytest.mark.parametrize(
    "name, neutral",
    [("brightness", 1), ("contrast", 1), ("saturation", 1), ("gamma", 1), ("hue", 0), ("blur", 0),
     ("tone", 0.5), ("posterize", 8), ("solarize", 255), ("sharpen", 0), ("emboss", 0)],
)  # fmt: skip
def test_a_neutral_magnitude_leaves_an_image_as_it_is(name, neutral, images):
    assert torch.allclose(
        getattr(operations, name)(images, torch.full((4,), float(neutral))), images, atol=5e-3
    )


def test_without_perspective_a_warp_is_exactly_one_of_four_flips(images, monkeypatch):
    monkeypatch.setattr(geometry, "PERSPECTIVE_CHANCE", 0)
    flips = [images[0], images[0].flip(1), images[0].flip(2), images[0].flip(1, 2)]
    warped = geometry.warp(images[:1].expand(40, -1, -1, -1), np.random.default_rng(0))
    found = [
        [torch.allclose(image, flip, atol=1e-4) for flip in flips].index(True) for image in warped
    ]
    assert set(found) == {0, 1, 2, 3}


def test_crops_lie_in_their_image_and_cover_the_share_asked_for():
    sizes = np.tile([2500, 2000], (2000, 1))
    boxes = geometry.draw_crops(sizes, (0.01, 0.2), np.random.default_rng(0))
    shares = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / (2500 * 2000)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= sizes).all()
    assert (shares.min(), shares.max()) == pytest.approx((0.01, 0.2), abs=0.002)


def test_a_seed_decides_all_that_is_done_to_a_batch(images):
    def augmented(seed):
        random = np.random.default_rng(seed)
        return strong.strong_augment(geometry.warp(images.repeat(8, 1, 1, 1), random), random)

    assert torch.equal(augmented(0), augmented(0)) and not torch.equal(augmented(0), augmented(1))


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_only_the_share_asked_for_is_changed(images, share):
    many = images.repeat(50, 1, 1, 1)
    changed = strong.strong_augment(many.clone(), np.random.default_rng(0), share) != many
    assert changed.flatten(1).any(dim=1).float().mean() == pytest.approx(share, abs=0.1)
