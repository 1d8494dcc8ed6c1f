from itertools import product
from typing import Any

import numpy as np
from pydantic import Field

import ensembler

KERNEL_SIZE, WAVELENGTHS, ANGLE_COUNT = 11, (3, 5, 8), 4


def _make_gabor_filters() -> Any:
    """Return Gabor filters on the mean of the color channels, `(height, width, channels, filters)`."""
    y, x = np.mgrid[:KERNEL_SIZE, :KERNEL_SIZE] - KERNEL_SIZE // 2
    kernels = [
        np.exp(-2 * (x**2 + y**2) / length**2) * np.sin(2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / length)
        for length, angle in product(WAVELENGTHS, np.arange(ANGLE_COUNT) * np.pi / ANGLE_COUNT)
    ]
    return np.repeat(np.stack(kernels, axis=-1)[:, :, None], 3, axis=2) / 3


class ColorTexture(ensembler.Backbone):
    """A soft color histogram and Gabor filter responses. It needs no pretrained weights."""

    name = "colour_texture"
    size = 128
    smallest = KERNEL_SIZE

    levels: int = Field(5, ge=2, le=10)
    """The number of histogram bins per color channel."""

    def preprocessing(self) -> Any:
        return "tf"  # Scales pixels to [-1, 1].

    def build(self, height: int, width: int) -> Any:
        import keras  # Imported here, after Ensembler has selected the Keras backend.

        # softmax(-|pixel - center|**2) = softmax(2 pixel . center - |center|**2), which is a 1x1 convolution.
        centers = np.array(list(product(np.linspace(-0.8, 0.8, self.levels), repeat=3)))
        sharpness, filters = self.levels**2, _make_gabor_filters()
        colors = keras.layers.Conv2D(len(centers), 1, 2, activation="softmax", kernel_initializer="zeros")
        textures = keras.layers.Conv2D(
            filters.shape[3], KERNEL_SIZE, 2, "same", use_bias=False, kernel_initializer="zeros"
        )
        images = keras.Input((height, width, 3))
        model = keras.Model(images, keras.layers.Concatenate()([colors(images), keras.ops.abs(textures(images))]))
        colors.set_weights([2 * sharpness * centers.T[None, None], -sharpness * (centers**2).sum(axis=1)])
        textures.set_weights([filters])
        return model
