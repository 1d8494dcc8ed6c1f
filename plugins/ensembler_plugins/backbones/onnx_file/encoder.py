"""The options of the backbone `onnx`. Importing this module does not load ONNX."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from ensembler import Encoder, Location
from ensembler.errors import RecipeError, suggest_name
from ensembler.extend import (
    CAFFE_MEAN,
    IMAGENET_MEAN,
    IMAGENET_STD,
    TOKEN_INPUTS,
    ImageFunction,
    Modality,
    OnnxGraph,
    Preprocessing,
    ResizeSpec,
    TextFunction,
    hash_file,
    hash_json,
    require_extra,
)
from ensembler_plugins.backbones.image_preprocessing import ColorTransform
from ensembler_plugins.backbones.onnx_file import companion_files

if TYPE_CHECKING:
    from ensembler_plugins.backbones.onnx_file.graph_editing import GraphSignature, TensorSpec

_log = logging.getLogger("ensembler")

_EMBEDDING_OUTPUTS = ("sentence_embedding", "image_embeds", "text_embeds", "last_hidden_state")
"""The names of the output to use among several, in order of preference."""
_COLOR_TRANSFORMS: dict[Preprocessing, ColorTransform] = {
    "none": ColorTransform.from_statistics(0, 1),
    "tf": ColorTransform.from_statistics(127.5, 127.5),
    "torch": ColorTransform.from_statistics(np.multiply(IMAGENET_MEAN, 255), np.multiply(IMAGENET_STD, 255)),
    "caffe": ColorTransform(np.eye(3)[::-1], -np.array(CAFFE_MEAN)),
}
_OPTIONS_BY_MODALITY = {"image": ("preprocess", "mean", "std"), "text": ("tokenizer", "prompt", "max_length")}


class OnnxEncoder(Encoder):
    """An image or text encoder in an .onnx file, run by ONNX Runtime."""

    name = "onnx"
    supports_pooling = True

    path: Location
    """The .onnx file."""
    output: str | None = None
    """The name of the output that holds the features, if there are several."""
    preprocess: Preprocessing | None = None
    """The preprocessing that the model expects, applied to RGB in 0-255. By default, preprocessor_config.json."""
    mean: tuple[float, float, float] | None = None
    """Instead of `preprocess`, the mean of each channel, for RGB in 0-1."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """With `mean`, the standard deviation of each channel."""
    tokenizer: Location | None = None
    """The tokenizer.json of a text model. By default, the one beside the model."""
    prompt: str | None = None
    """A prefix of every text."""
    max_length: int | None = Field(None, ge=2)
    """The number of tokens that a text is truncated to. By default, the tokenizer's limit."""

    @model_validator(mode="after")
    def _validate_model_file(self) -> Self:
        require_extra(("onnx", "onnxruntime", "tokenizers"), "onnx", self.path)
        modality = self.get_modality()
        for option in _OPTIONS_BY_MODALITY["text" if modality == "image" else "image"]:
            if getattr(self, option) is not None:
                raise RecipeError(f"`{option}` does not apply to {self.path}, whose modality is {modality!r}.")
        if (self.mean is None) != (self.std is None) or (self.mean and self.preprocess):
            raise RecipeError("expected either `preprocess`, or both `mean` and `std`.")
        output = self._select_output()
        if self.pooling and (len(output.shape) == 2 or (self.pooling == "cls" and len(output.shape) == 4)):
            raise RecipeError(f"`pooling: {self.pooling}` does not apply to {output.name}, of shape {output.shape}.")
        self.weights_fingerprint()  # This reads the preprocessing, so that its errors are early.
        return self

    @classmethod
    def expand_shorthand(cls, value: Any) -> dict[str, Any] | None:
        return {"path": value} if isinstance(value, str) and value.endswith(".onnx") else None

    @cached_property
    def _signature(self) -> "GraphSignature":
        from ensembler_plugins.backbones.onnx_file.graph_editing import read_signature

        return read_signature(Path(self.path))

    def get_modality(self) -> Modality:
        shapes = {spec.name: spec.shape for spec in self._signature.inputs}
        if "input_ids" in shapes and all(name in TOKEN_INPUTS and len(shape) == 2 for name, shape in shapes.items()):
            return "text"
        if len(shapes) == 1 and all(len(shape) == 4 and {shape[1], shape[3]} & {3, None} for shape in shapes.values()):
            return "image"
        raise RecipeError(
            f"{self.path} has the inputs {shapes}; expected one input of RGB images (NCHW or NHWC), or else input_ids "
            "and optionally attention_mask and token_type_ids, each (batch, tokens)."
        )

    def _select_output(self) -> "TensorSpec":
        outputs = {spec.name: spec for spec in self._signature.outputs}
        if self.output and self.output not in outputs:
            raise RecipeError(f"{self.path} has no output {self.output!r}. {suggest_name(self.output, outputs)}")
        names = [self.output] if self.output else outputs if len(outputs) == 1 else _EMBEDDING_OUTPUTS
        if (output := next((outputs[name] for name in names if name in outputs), None)) is None:
            raise RecipeError(f"{self.path} has the outputs {', '.join(outputs)}. Select one with `output`.")
        if len(output.shape) not in (2, 3, 4):
            raise RecipeError(
                f"the output {output.name} of {self.path} has the shape {output.shape}; expected (batch, features), "
                "(batch, tokens, features) or a feature map."
            )
        return output

    @property
    def _is_channels_first(self) -> bool:
        """A graph whose axes are all dynamic has a layout only by convention: transformers exports NCHW."""
        image_input = self._signature.inputs[0]
        if 3 not in (image_input.shape[1], image_input.shape[3]) and image_input.name != "pixel_values":
            raise RecipeError(f"the input of {self.path} has the shape {image_input.shape}; expected 3 channels.")
        return image_input.shape[3] != 3

    def _get_fixed_size(self) -> tuple[int | None, ...]:
        shape = self._signature.inputs[0].shape
        return shape[2:] if self._is_channels_first else shape[1:3]

    @cached_property
    def _image_preprocessing(self) -> tuple[ResizeSpec, ColorTransform]:
        if self.preprocess:
            return ResizeSpec(), _COLOR_TRANSFORMS[self.preprocess]
        if self.mean and self.std:
            return ResizeSpec(), ColorTransform.from_statistics(np.multiply(self.mean, 255), np.multiply(self.std, 255))
        if self._signature.inputs[0].dtype == np.uint8:
            return ResizeSpec(), _COLOR_TRANSFORMS["none"]
        if config_path := companion_files.find_companion_file(Path(self.path), "preprocessor_config.json"):
            return companion_files.read_processor_config(config_path)
        hint = (
            f"Set `preprocess` to none (0-255), torch (ImageNet's statistics), tf (-1 to 1) or caffe, as in "
            f"{{use: {Path(self.path).name}, preprocess: torch}}, or set `mean` and `std`."
        )
        if self._is_channels_first:  # Models from PyTorch almost never take raw pixels, unlike many from Keras.
            raise RecipeError(f"{self.path} does not say how its input is normalized. {hint}")
        _log.warning("%s does not say how its input is normalized, so it gets RGB in 0-255. %s", self.path, hint)
        return ResizeSpec(), _COLOR_TRANSFORMS["none"]

    @cached_property
    def _tokenizer_json(self) -> str:
        path = self.tokenizer or companion_files.find_companion_file(Path(self.path), "tokenizer.json")
        if not path:
            raise RecipeError(f"{self.path} embeds text, but has no tokenizer.json beside it. Set `tokenizer`.")
        shapes = {spec.name: spec.shape for spec in self._signature.inputs}
        fixed_length, has_attention_mask = shapes["input_ids"][1], "attention_mask" in shapes
        return companion_files.load_tokenizer(Path(path), self.max_length, fixed_length, has_attention_mask)

    def weights_fingerprint(self) -> str:
        if self.get_modality() == "text":
            preprocessing = [self._tokenizer_json, self.prompt]
        else:
            colors = self._image_preprocessing[1]
            preprocessing = [colors.matrix.tolist(), colors.offset.tolist()]
        return hash_json(self._select_output().name, preprocessing, *map(hash_file, self._signature.data_files))

    def get_name_prefix(self) -> str:
        return "_".join(filter(None, (Path(self.path).stem, self.output, self.pooling)))

    def get_default_size(self) -> tuple[int, int]:
        (height, width), resize = self._get_fixed_size(), self._image_preprocessing[0]
        return height or resize.height or self.size, width or resize.width or self.size

    def get_default_resize(self) -> ResizeSpec:
        return replace(self._image_preprocessing[0], height=0, width=0)

    def check_size(self, height: int, width: int) -> None:
        fixed_height, fixed_width = self._get_fixed_size()
        if (fixed_height or height, fixed_width or width) != (height, width):
            raise RecipeError(
                f"the view {height}x{width} does not fit {self.path}, which accepts only {fixed_height}x{fixed_width}."
            )

    def to_onnx(self, size: tuple[int, int] | None = None) -> OnnxGraph:
        from ensembler_plugins.backbones.onnx_file.graph_editing import GraphEditor

        editor, inputs = GraphEditor(Path(self.path)), self._signature.inputs
        output, pooling = self._select_output(), self.pooling or "avg"
        if size:
            editor.add_image_input(inputs[0], size, self._image_preprocessing[1], self._is_channels_first)
            return OnnxGraph(editor.serialize_model(output, pooling, self._is_channels_first))
        for spec in inputs:
            editor.add_token_input(spec)
        mask_input = next((spec.name for spec in inputs if spec.name == "attention_mask"), None)
        model = editor.serialize_model(output, pooling, mask_input=mask_input)
        return OnnxGraph(model, self._tokenizer_json, self.prompt or "")

    def load_image_function(self, height: int, width: int) -> ImageFunction:
        return self.to_onnx((height, width)).load_image_function()

    def load_text_function(self) -> TextFunction:
        return self.to_onnx().load_text_function()
