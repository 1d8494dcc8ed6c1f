import h5py
import numpy as np
import pytest

from ensembler.vision.base import IMAGENET_STD
from ensembler.vision.networks.keras_backend import build_without_initializers, keras, run_in_isolated_thread
from ensembler_plugins.backbones import keras_applications
from zoo_samples import assert_close, make_noise_image, predict_in_full_precision, set_value

IMAGES = np.array([make_noise_image(0), make_noise_image(1)], np.float32)


def build_stem(has_rescaling):
    """Return the input layers of Keras's EfficientNet. Only `weights="imagenet"` gives the second rescaling."""

    def build_model():
        images = keras.Input((8, 8, 3))
        x = keras.layers.Normalization()(keras.layers.Rescaling(1 / 255)(images))
        if has_rescaling:
            x = keras.layers.Rescaling([deviation**-0.5 for deviation in IMAGENET_STD])(x)
        return keras.Model(images, keras.layers.Conv2D(4, 3)(x))

    return run_in_isolated_thread(lambda: build_without_initializers(build_model, seed=0))


def save_model(model, name):
    from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group

    if name == "legacy.h5":
        with h5py.File(name, "w") as file:
            save_weights_to_hdf5_group(file, model)
    else:
        (model.save_weights if name.endswith(".weights.h5") else model.save)(name)


@pytest.mark.parametrize("name", ["tuned.weights.h5", "tuned.keras", "legacy.h5", "model.h5"])
@pytest.mark.parametrize("has_rescaling", [False, True])
def test_load_reproduces_features_of_saved_model(has_rescaling, name, tmp_path):
    original, loaded = build_stem(has_rescaling), build_stem(False)
    set_value(original.get_layer("normalization").weights[1], IMAGENET_STD)
    original.get_layer("normalization").finalize_state()
    save_model(original, name)
    keras_applications.load_keras_weights(loaded, tmp_path / name, "EfficientNetB0")
    assert_close(predict_in_full_precision(loaded, IMAGES), predict_in_full_precision(original, IMAGES))
