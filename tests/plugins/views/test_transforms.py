import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage

from zoo_samples import get_single_embedding, make_noise_image, run_embed, save_image

IMAGE = make_noise_image(0, 8, 12)
X = IMAGE.astype(float)
BLURRED = ndimage.convolve(X, np.outer([1, 2, 1], [1, 2, 1])[..., None] / 16, mode="nearest")


def compute_view(image, height, width, **views):
    save_image("images/a.png", image)
    embeddings = run_embed("images", views={"height": height, "width": width, **views})
    return get_single_embedding(embeddings).reshape(height, width, 3)


@pytest.mark.parametrize(
    ("views", "expected", "tolerance"),
    [
        ({"flip": True}, X[:, ::-1], 0),
        ({"flip_vertical": True}, X[::-1], 0),
        ({"rotate": 180}, X[::-1, ::-1], 0),
        ({"rotate": 25}, ndimage.rotate(X, 25, reshape=False, order=1, mode="reflect"), 0.01),
        ({"shift_x": 0.25}, ndimage.shift(X, (0, 3, 0), order=0, mode="reflect"), 0),
        ({"shift_y": -0.25}, ndimage.shift(X, (-2, 0, 0), order=0, mode="reflect"), 0),
        ({"brightness": 1.5}, np.minimum(X * 1.5, 255), 0),
        ({"contrast": 1.5}, ImageEnhance.Contrast(Image.fromarray(IMAGE)).enhance(1.5), 1.5),
        ({"filter": "blur"}, BLURRED, 1e-3),
        ({"filter": "sharpen"}, (2 * X - BLURRED).clip(0, 255), 1e-3),
        ({"filter": "edges"}, (8 * abs(X - BLURRED)).clip(0, 255), 1e-3),
        ({"filter": "grey"}, Image.fromarray(IMAGE).convert("L").convert("RGB"), 0.51),
        ({"invert": True, "brightness": 0.5, "flip": True}, 255 - X[:, ::-1] / 2, 0),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_view_matches_reference_implementation(views, expected, tolerance):
    np.testing.assert_allclose(compute_view(IMAGE, 8, 12, **views), np.asarray(expected), rtol=0, atol=tolerance)


def test_height_and_width_resize_independently():
    expected = Image.fromarray(IMAGE).resize((5, 16), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(compute_view(IMAGE, 16, 5), expected)
