"""The options under a recipe's `train`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, ValidatorFunctionWrapHandler, field_validator

from ensembler.data.options import Options

SideLength = Annotated[int, Field(ge=1, le=4096)]


class Augment(Options):
    """Random data augmentation, sampled for each image in each epoch."""

    flip: bool = True
    """Whether to flip horizontally, with probability 0.5."""
    flip_vertical: bool = False
    """Whether to flip vertically, with probability 0.5."""
    crop: float = Field(0.7, gt=0, le=1)
    """The minimum fraction of the image's area in a random crop."""
    rotate: float = Field(0, ge=0, le=180)
    """The maximum rotation in degrees, in either direction."""
    brightness: float = Field(0, ge=0, lt=1)
    """The maximum deviation of the brightness factor from 1."""
    contrast: float = Field(0, ge=0, lt=1)
    """The maximum deviation of the contrast factor from 1."""


NO_AUGMENTATION = Augment(flip=False, flip_vertical=False, crop=1, rotate=0, brightness=0, contrast=0)


def _parse_augment_flag(value: Any) -> Any:
    text = str(value).lower()
    return Augment() if text in ("true", "yes") else NO_AUGMENTATION if text in ("false", "no", "none") else value


def _to_size_pair(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else (value, value)


class Train(Options):
    """Options for fine-tuning a backbone, once per cross-validation fold."""

    folds: int = Field(5, ge=2, le=100)
    """The number of folds, shared by all backbones. Ignored if the labels have a fold column."""
    size: Annotated[
        tuple[SideLength, SideLength] | None,
        BeforeValidator(_to_size_pair, json_schema_input_type=tuple[SideLength, SideLength] | SideLength | None),
    ] = None
    """The input height and width, or one number for both. By default, the backbone's default size."""
    layers: Literal["head", "all"] | Annotated[int, Field(ge=0)] = "all"
    """The layers to train: `head` (a linear probe), `all`, or the head and this many final layers with weights."""
    epochs: int = Field(10, ge=1, le=10_000)
    batch_size: int = Field(32, ge=2, le=65_536)
    optimizer: Literal["adamw", "adam", "sgd", "rmsprop"] = "adamw"
    learning_rate: float | None = Field(None, gt=0)
    """The peak learning rate of all trained layers. By default, the head and the backbone have separate rates, scaled
    by the number of steps."""
    weight_decay: float | None = Field(None, ge=0)
    """The weight decay of kernels. By default, 0.01 with adamw and otherwise none."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: float = Field(0.1, ge=0, lt=1)
    """The fraction of the steps used for linear learning rate warmup."""
    augment: Annotated[Augment, BeforeValidator(_parse_augment_flag, json_schema_input_type=Augment | bool)] = Augment()
    label_smoothing: float = Field(0, ge=0, lt=1)
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    """`balanced`, or a mapping from class to weight. Classes that are not listed have weight 1."""
    mixed_precision: bool | None = None
    """Whether to compute in bfloat16. By default, true on a GPU that supports it."""
    seed: int | None = Field(None, ge=0)
    """The seed for the folds, shuffling, augmentation and dropout. By default, the recipe's."""

    @field_validator("layers", "class_weights", mode="wrap")
    @classmethod
    def _validate_union_field(cls, value: Any, handler: ValidatorFunctionWrapHandler, info: Any) -> Any:
        expected = {"layers": "head, all or a number of layers", "class_weights": "balanced, or classes with weights"}
        try:
            return handler({str(key): weight for key, weight in value.items()} if isinstance(value, dict) else value)
        except ValueError:
            raise ValueError(f"expected {expected[info.field_name]}; found {value!r:.80}.") from None

    def with_defaults(self, defaults: "Train") -> "Train":
        """Return these options, with unset ones taken from `defaults`."""
        augment = defaults.augment.model_copy(update=self.augment.model_dump(exclude_unset=True))
        return defaults.model_copy(
            update={key: getattr(self, key) for key in self.model_fields_set} | {"augment": augment}
        )
