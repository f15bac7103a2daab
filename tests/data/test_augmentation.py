import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import functional as reference

from acatool.data.batches import crop_and_resize, cut_out, jittered, shift_and_flip, warped

IMAGE = torch.arange(1.0, 31).view(5, 6, 1)


@pytest.mark.parametrize("flip", [False, True])
def test_shifts_and_flips_are_all_the_crops_of_the_padded_image(flip):
    padded = F.pad(IMAGE[..., 0], [1] * 4)
    crops = [padded[top : top + 5, left : left + 6] for top in range(3) for left in range(3)]
    crops += [crop.flip(1) for crop in crops] * flip
    found = shift_and_flip(IMAGE.expand(400, -1, -1, -1), 1, flip)
    assert {str(each[..., 0].tolist()) for each in found} == {str(c.tolist()) for c in crops}


def test_cutout_blanks_a_square_that_may_overhang():
    blank = cut_out(IMAGE.expand(400, -1, -1, -1), 2, torch.zeros(1)) == 0
    assert set(blank.sum((1, 2, 3)).tolist()) == {1, 2, 4}


def test_a_resized_crop_is_torchvisions():
    images = torch.rand(1, 16, 16, 3)
    quarter_in_the_corner = torch.tensor([[(0.25 - 0.08) / 0.92, 0.5, 0, 0]])
    expected = reference.resized_crop(images.permute(0, 3, 1, 2), 0, 0, 8, 8, [16, 16])
    found = crop_and_resize(images, quarter_in_the_corner).permute(0, 3, 1, 2)
    # At the crop's inner border we still see the neighbouring pixels.
    torch.testing.assert_close(found[..., :-1, :-1], expected[..., :-1, :-1])


def test_jitter_differs_by_image_and_vanishes_at_zero():
    images = torch.rand(1, 4, 4, 3).expand(2, -1, -1, -1)
    assert not torch.equal(*jittered(images, 0.4))
    torch.testing.assert_close(jittered(images, 0), images)


@pytest.mark.parametrize(
    ("draws", "angle", "scale"), [([1.0, 0, 0], -15, 1), ([0.0, -1, 0], 0, 1.2)]
)
def test_a_warp_is_torchvisions_also_of_an_oblong_image(draws, angle, scale):
    images, bilinear = torch.rand(1, 20, 30, 3), reference.InterpolationMode.BILINEAR
    expected = reference.affine(images.permute(0, 3, 1, 2), angle, [0, 0], scale, [0], bilinear)
    found = warped(images, torch.tensor(draws)[:, None]).permute(0, 3, 1, 2)
    middle = (..., slice(5, -5), slice(5, -5))  # torchvision pads with black
    torch.testing.assert_close(found[middle], expected[middle], atol=1e-4, rtol=0)
