"""Contract checks for backbones, encoders and views."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from ensembler.errors import RecipeError
from ensembler.testing.assertions import enforce_rule, require_close, require_condition
from ensembler.testing.synthetic_data import make_images
from ensembler.vision.base import Backbone, ResizeSpec, View
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.encoder import Encoder
from ensembler.vision.encoder_checks import load_encoder_function, make_example_batch, measure_difference
from ensembler.vision.encoder_conversion import CONVERSION_TOLERANCE, build_checked_graph


def _choose_test_size(backbone: Backbone) -> tuple[int, int]:
    side = max(32, backbone.smallest)
    with suppress(RecipeError):
        backbone.check_size(side, side + 16)
        return side, side + 16
    return backbone.get_default_size()


def check_backbone(backbone: Backbone) -> None:
    from ensembler.vision.networks.builder import build_network
    from ensembler.vision.networks.compilation import CompiledNetwork
    from ensembler.vision.networks.keras_backend import run_in_isolated_thread
    from ensembler.vision.networks.serialization import deserialize_model, serialize_architecture

    size = _choose_test_size(backbone)
    images = make_images(2, *size).astype(np.float32)
    with enforce_rule(
        f"`build` must return a Keras model for images of {size[0]}x{size[1]}, whose features are finite"
    ):
        network = CompiledNetwork(ImageCandidate(backbone.name, backbone, ResizeSpec(*size)))
        model, weights = network.model, network.model.get_weights()
        expected = run_in_isolated_thread(lambda: model.predict_on_batch(images))
        require_condition(np.isfinite(expected).all(), "Found NaN or infinity")
    with enforce_rule("every build must have the same weights and fingerprint, or the cache serves stale features"):
        require_condition(
            all(map(np.array_equal, build_network(backbone, *size).get_weights(), weights)), "The weights differ"
        )
        require_condition(backbone.fingerprint() == backbone.fingerprint(), "The fingerprints differ")
    with enforce_rule("the compiled network, at batch size 1, must equal the Keras model"):
        predict_batch = network.make_predict_function(1)
        require_close(
            np.concatenate([predict_batch(image[None]) for image in images]), expected, 1e-4 * np.abs(expected).max()
        )
    with enforce_rule("Keras must save it and load it safely, so use built-in Keras layers or registered ones"):
        deserialize_model(serialize_architecture(model), weights, backbone.name)


def check_encoder(encoder: Encoder) -> None:
    require_condition(encoder.get_modality() in ("image", "text"), "`get_modality` must return 'image' or 'text'")
    size = encoder.get_default_size() if encoder.get_modality() == "image" else None
    batch = make_example_batch(size)
    with enforce_rule("its function must return finite features of shape (batch, features)"):
        function = load_encoder_function(encoder, size)
        expected = np.array(function(batch), np.float32)
        require_condition(expected.ndim == 2 and len(expected) == len(batch), f"Found the shape {expected.shape}")
        require_condition(np.isfinite(expected).all(), "Found NaN or infinity")
    with enforce_rule("its function must not modify the batch, which other candidates share"):
        require_condition(np.array_equal(batch, make_example_batch(size)), "The batch changed")

    def require_expected(features: np.ndarray) -> None:
        difference = measure_difference(features, expected)
        require_condition(difference <= CONVERSION_TOLERANCE, f"The features differ by {difference:.2g}")

    with enforce_rule("every load must have the same features and fingerprint, or the cache serves stale features"):
        require_expected(load_encoder_function(encoder, size)(batch))
        require_condition(encoder.fingerprint() == encoder.fingerprint(), "The fingerprints differ")
    rows = [batch[index : index + 1] for index in range(len(batch))]
    with enforce_rule("a row's features must be independent of the other rows in the batch"):
        require_expected(np.concatenate([np.array(function(row)) for row in rows]))
    with enforce_rule("its function must be thread-safe"), ThreadPoolExecutor(len(rows)) as threads:
        require_expected(np.concatenate(list(threads.map(function, rows))))
    with enforce_rule("`to_onnx` must return None, or a graph with the same features"):
        build_checked_graph(encoder, size)


def _with_non_default_value(view: View) -> View:
    """A view at its default value is never applied, so a nearby value replaces it."""
    value = view.value
    if not view.is_pixel_transform and isinstance(value, int | float):
        for new_value in [not value] if isinstance(value, bool) else [value + 0.5, value + 1, value - 0.5]:
            with suppress(ValueError):
                return type(view).model_validate({**dict(view), "value": new_value})
    return view


def check_view(view: View) -> None:
    from ensembler.vision.networks.compilation import apply_views, compile_views
    from ensembler.vision.networks.keras_backend import keras, run_in_isolated_thread

    images, view = make_images(3, 9, 12), _with_non_default_value(view)
    require_condition(
        type(view).model_fields["value"].default is not True, "its default means no change, so it cannot be True"
    )
    require_condition(isinstance(view.frame(ResizeSpec()), ResizeSpec), "`frame` must return a `ResizeSpec`")
    require_condition(
        type(view).apply is not View.apply or type(view).frame is not View.frame, "it must have `apply` or `frame`"
    )

    def apply_eagerly(view: View, images: np.ndarray) -> np.ndarray:
        return run_in_isolated_thread(lambda: keras.ops.convert_to_numpy(apply_views([view], images)))

    with enforce_rule("`apply` must return images of the same shape, in 0 to 255"):
        transformed = apply_eagerly(view, images)
        require_condition(
            transformed.min() >= 0 and 1 < transformed.max() <= 255.001,
            f"They range from {transformed.min()} to {transformed.max()}",
        )
    with enforce_rule("`apply` must be deterministic, and independent of the other images in the batch"):
        require_close(apply_eagerly(view, images[1:2]), transformed[1:2], 1e-3)
    if view.portable:
        with enforce_rule("a `portable` view must give the same output when compiled, and accept a symbolic tensor"):
            require_close(compile_views([view], images.shape)(images), transformed, 1e-2)
            run_in_isolated_thread(lambda: apply_views([view], keras.Input(images.shape[1:])))
