"""The base classes of backbones and views. Importing this module does not load Keras."""

import math
from abc import abstractmethod
from dataclasses import astuple, dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, PlainSerializer, PlainValidator, WithJsonSchema

from ensembler.data.component import Component
from ensembler.errors import RecipeError
from ensembler.utils.hashing import hash_class_source, hash_json
from ensembler.vision import view_grid
from ensembler.vision.option_keys import hash_option_files, hash_option_values
from ensembler.vision.training.options import Train

Model: TypeAlias = Any
"""A `keras.Model`."""
Tensor: TypeAlias = Any
"""Any input of `keras.ops`: an array, a tracer or a symbolic tensor."""
Resample: TypeAlias = Literal["bilinear", "bicubic", "lanczos", "nearest"]
Aspect: TypeAlias = Literal["stretch", "crop", "pad"]
Modality: TypeAlias = Literal["image", "text"]
Preprocessing: TypeAlias = Literal["none", "caffe", "torch", "tf"]
Pooling: TypeAlias = Literal["avg", "max", "cls"]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CAFFE_MEAN = (103.939, 116.779, 123.68)
"""ImageNet's mean as BGR in 0-255."""
_NON_NETWORK_OPTIONS = ("views", "train", "label", "mixed_precision")
"""The options of a backbone that do not affect what `build` returns."""
_ROUNDING_MARGIN = 1e-9
"""Keeps a quotient such as 224 / (224 / 232) from being rounded down to the integer below."""


class ResizeGeometry(NamedTuple):
    """The size of the resized image, and the offset of the output window in it. A negative offset means padding."""

    height: int
    width: int
    top: int
    left: int


@dataclass(frozen=True, order=True)
class ResizeSpec:
    """The target size and resampling filter of a resize, and how it treats the aspect ratio.

    Attributes:
        height: The output height in pixels, or 0 if it is unset.
        width: The output width, likewise.
        resample: Pillow's filter.
        aspect: `stretch` scales each axis separately. `crop` scales the image until it covers the output, and keeps
            the center. `pad` scales it until it fits, and centers it on gray.
        crop_fraction: The image is scaled to the output size divided by this, and then its center is cropped.
        offset_rounding: How the offset of a crop is rounded: `even` as in timm, or `down` as in transformers.
    """

    height: int = 0
    width: int = 0
    resample: Resample = "bilinear"
    aspect: Aspect = "stretch"
    crop_fraction: float = 1.0
    offset_rounding: Literal["even", "down"] = "even"

    @property
    def is_plain_stretch(self) -> bool:
        """Whether the image is only stretched to the output size, with no crop and no padding."""
        return self.aspect == "stretch" and self.crop_fraction == 1

    @property
    def cache_key(self) -> tuple[Any, ...]:
        """The settings that affect the pixels, as JSON data."""
        return (self.height, self.width, self.resample) if self.is_plain_stretch else astuple(self)

    def get_scaled_size(self) -> tuple[int, int]:
        """Return the `(height, width)` that the image is stretched to, covers or fits, before the center crop."""
        height, width = (math.floor(side / self.crop_fraction + _ROUNDING_MARGIN) for side in (self.height, self.width))
        return height, width

    def compute_geometry(self, image_height: int, image_width: int) -> ResizeGeometry:
        """Return how an image of this size is resized, and then cropped or padded."""
        height, width = self.get_scaled_size()
        if self.aspect != "stretch":
            is_wider = image_width * height >= image_height * width
            if is_wider == (self.aspect == "crop"):
                width = max(1, image_width * height // image_height)
            else:
                height = max(1, image_height * width // image_width)
        round_offset = round if self.offset_rounding == "even" else math.floor
        top, left = round_offset((height - self.height) / 2), round_offset((width - self.width) / 2)
        return ResizeGeometry(height, width, top, left)


class View(Component):
    """A deterministic image transformation, as in test-time augmentation.

    Each combination of a backbone and views is one candidate. A subclass sets `name`, annotates `value`, and overrides
    `frame` (to control resizing) or `apply` (to transform pixels). In a recipe's `views`, `name` is a key, and each
    value of that key becomes the `value` of one instance.

    Attributes:
        name: The key in a recipe's `views`.
        portable: Whether `apply` uses only `keras.ops`, so that it can be compiled and exported.
        value: The view's parameter. Its default, if any, means the identity: `apply` is then not called.

    Examples:
        >>> class Invert(View):
        ...     name = "invert"
        ...     portable = True
        ...     value: bool = False
        ...
        ...     def apply(self, images):
        ...         return 255.0 - images
    """

    portable: ClassVar[bool] = False

    value: Any = None

    def frame(self, frame: ResizeSpec) -> ResizeSpec:
        """Return the resize settings with this view's changes.

        Args:
            frame: The settings from the preceding views, in alphabetical order, starting from the backbone's
                defaults. An unset side is 0.
        """
        return frame

    def apply(self, images: Tensor) -> Tensor:
        """Transform a batch of resized images.

        Args:
            images: RGB, float32 `(batch, height, width, 3)` in 0-255. A NumPy array unless `portable` is true.

        Returns:
            Images of the same shape and range.
        """
        return images

    @property
    def is_pixel_transform(self) -> bool:
        return type(self).apply is not View.apply and self.value != type(self).model_fields["value"].default

    @property
    def tag(self) -> str:
        """This view's part of a candidate's name, such as `rotate10`."""
        value = f"{self.value:g}" if isinstance(self.value, float) else self.value
        return self.name if value is True else f"{self.name}{value}"

    def fingerprint(self) -> str:
        """Return a cache key that changes whenever the output pixels would."""
        return hash_json(self.name, hash_option_values(self), hash_option_files(self), hash_class_source(type(self)))


ViewGrids = Annotated[
    tuple[dict[str, tuple[View, ...]], ...],
    PlainValidator(partial(view_grid.parse_view_grids, View)),
    PlainSerializer(view_grid.serialize_view_grids),
    WithJsonSchema({"anyOf": [{"type": "object"}, {"type": "array", "items": {"type": "object"}}]}),
]
"""Grids that each map a view's name to one instance per value."""


class Backbone(Component):
    """A feature extractor that maps images to embeddings.

    A subclass sets `name` and implements `build`. Its annotated fields become recipe options.

    Attributes:
        name: The name in a recipe's `backbones`.
        size: The default height and width of the input, in pixels.
        smallest: The minimum height and width of the input, in pixels.
        has_size_specific_weights: Whether `build` loads different weights for different input sizes. If so, a
            fine-tuned backbone uses the weights of its training size for every view.

    Examples:
        >>> class MeanColor(Backbone):
        ...     name = "mean_color"
        ...     size = 32
        ...
        ...     def build(self, height, width):
        ...         from ensembler.extend import keras
        ...
        ...         images = keras.Input((height, width, 3))
        ...         return keras.Model(images, keras.layers.GlobalAveragePooling2D()(images))
    """

    size: ClassVar[int] = 224
    smallest: ClassVar[int] = 1
    has_size_specific_weights: ClassVar[bool] = False

    layer: str | None = None
    """The layer to extract features from. By default, the last."""
    pooling: Pooling = "avg"
    """Global average pooling, global max pooling, or a transformer's class token."""
    views: ViewGrids = ()
    """Views for this backbone, which replace the shared `views`."""
    train: Train | None = None
    """Training options for this backbone, which override the shared `train` key by key."""
    label: str | None = Field(None, pattern=r"^\w[\w.+-]{0,79}$")
    """The prefix of its candidates' names."""
    mixed_precision: bool = False
    """Whether to embed and predict in bfloat16, which is faster on a GPU. Features keep about two decimal digits."""

    @abstractmethod
    def build(self, height: int, width: int) -> Model:
        """Build the network and load its weights. This may be called once per input size, and on any thread.

        Args:
            height: The input height in pixels.
            width: The input width in pixels.

        Returns:
            A Keras model. Its input is float32 `(batch, height, width, 3)`, after `preprocessing`. Its output is a
            feature map `(batch, y, x, features)`, tokens `(batch, tokens, features)` or `(batch, features)`.
            `pooling` reduces the first two to `(batch, features)`.
        """

    @classmethod
    def expand_shorthand(cls, value: Any) -> dict[str, Any] | None:
        """Return this backbone's options if `value`, an item of `backbones` such as a path, is its shorthand."""
        return None

    def get_modality(self) -> Modality:
        """Return `"image"` or `"text"`. Only an `Encoder` can embed text."""
        return "image"

    def with_default_modality(self, modality: Modality) -> Self:
        """Return a copy with this modality if the backbone does not determine its own, as with a plain function."""
        return self

    def preprocessing(self) -> Preprocessing:
        """Return the preprocessing that is applied to RGB in 0-255 before the model, named as in Keras.

        Returns:
            `"none"`; `"tf"` (scaled to -1 to 1); `"torch"` (scaled to 0 to 1, then standardized with ImageNet's
            statistics); or `"caffe"` (BGR, minus ImageNet's mean).
        """
        return "none"

    def weights_fingerprint(self) -> str:
        """Return a cache key that changes whenever the weights do, without building the model.

        The default hashes the options and the class's source. Files that options name are always hashed in addition.
        """
        return hash_json(hash_option_values(self, _NON_NETWORK_OPTIONS), hash_class_source(type(self)))

    def fingerprint(self) -> str:
        """Return a cache key that changes whenever the embeddings of an image would."""
        files = hash_option_files(self, _NON_NETWORK_OPTIONS)
        key = hash_json(self.name, self.layer, self.pooling, self.preprocessing(), self.weights_fingerprint(), files)
        return hash_json(key, "bfloat16") if self.mixed_precision else key

    def get_default_size(self) -> tuple[int, int]:
        """Return the default input `(height, width)`."""
        return self.size, self.size

    def get_default_resize(self) -> ResizeSpec:
        """Return the resize settings that views start from. Their size is unset, since `get_default_size` gives it."""
        return ResizeSpec()

    def get_training_size(self) -> tuple[int, int]:
        """Return `train.size`, or else the default size. Views that set no size use it too."""
        return (self.train and self.train.size) or self.get_default_size()

    def check_size(self, height: int, width: int) -> None:
        """Raise `RecipeError` if the network does not support this input size."""
        if min(height, width) < self.smallest:
            raise RecipeError(
                f"the view {height}x{width} is too small for {self.name}, which needs at least "
                f"{self.smallest}x{self.smallest}."
            )

    def get_name_prefix(self) -> str:
        """Return the default prefix of candidate names, which `label` overrides."""
        pooling = None if self.pooling == type(self).model_fields["pooling"].default else self.pooling
        return "_".join(filter(None, (self.name, self.layer, pooling)))

    def dump_options(self) -> dict[str, Any]:
        # Unset training options are omitted, so that the shared ones still apply when the recipe is read back.
        train = self.train and self.train.model_dump(mode="json", exclude_unset=True)
        return {**super().dump_options(), "views": view_grid.serialize_view_grids(self.views), "train": train}
