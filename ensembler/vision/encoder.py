"""The base class of backbones that run outside Keras."""

from typing import ClassVar, Self

from pydantic import model_validator

from ensembler.errors import PluginError, RecipeError
from ensembler.vision.base import Backbone, Model, Pooling
from ensembler.vision.onnx_graph import ImageFunction, OnnxGraph, TextFunction


class Encoder(Backbone):
    """A frozen backbone that runs outside Keras, and maps images or text to embeddings.

    A subclass sets `name`, and implements `load_image_function`, or else `load_text_function` and `get_modality`.
    Its annotated fields become recipe options. The options `train`, `layer` and `mixed_precision` need Keras.

    Attributes:
        supports_pooling: Whether the subclass applies the option `pooling`. Otherwise, setting it is an error.

    Examples:
        >>> class MeanColor(Encoder):
        ...     name = "mean_color"
        ...     size = 32
        ...
        ...     def load_image_function(self, height, width):
        ...         return lambda images: images.mean(axis=(1, 2))
    """

    supports_pooling: ClassVar[bool] = False

    pooling: Pooling | None = None  # type: ignore[assignment]
    """The average, the maximum or the first of the model's tokens. By default, the model's own pooling."""

    @model_validator(mode="after")
    def _validate_keras_options(self) -> Self:
        for option in ("train", "layer", "mixed_precision"):
            if getattr(self, option):
                raise RecipeError(f"`{option}` needs a Keras backbone, and {self.get_name_prefix()} is not one.")
        if self.pooling and not self.supports_pooling:
            raise RecipeError(f"the backbone {self.name!r} returns pooled features, so it has no option `pooling`.")
        return self

    @property
    def runs_code(self) -> bool:
        """Whether the options contain code or allow a model's code to run. If so, a saved copy needs `trust`."""
        return False

    def load_image_function(self, height: int, width: int) -> ImageFunction:
        """Load the model. This may be called once per input size, and on any thread.

        Args:
            height: The input height in pixels.
            width: The input width in pixels.

        Returns:
            A thread-safe function from float32 RGB `(batch, height, width, 3)` in 0-255 to `(batch, features)`.
        """
        raise PluginError(f"{type(self).__name__} has the modality 'image', but lacks load_image_function.")

    def load_text_function(self) -> TextFunction:
        """Load the model.

        Returns:
            A thread-safe function from a non-empty list of strings to `(batch, features)`.
        """
        raise PluginError(f"{type(self).__name__} has the modality 'text', but lacks load_text_function.")

    def to_onnx(self, size: tuple[int, int] | None = None) -> OnnxGraph | None:
        """Convert the encoder to ONNX, so that a saved run predicts with ONNX Runtime alone and can be exported.

        Args:
            size: The input `(height, width)`, or None for text.

        Returns:
            The graph, which is compared with the encoder before it is used. By default None: a saved run then stores
            the options, and needs the plugin to predict.
        """
        return None

    def build(self, height: int, width: int) -> Model:
        raise RecipeError(f"{self.get_name_prefix()} is not a Keras backbone, so it has no Keras model.")
