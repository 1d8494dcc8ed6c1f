"""A model of timm or transformers as a PyTorch module from pixels to features."""

import inspect
from typing import Any

import numpy as np
import torch

from ensembler.errors import RecipeError
from ensembler.extend import ImageFunction, OnnxGraph, Pooling
from ensembler_plugins.backbones.hub import torch_runtime
from ensembler_plugins.backbones.hub.model_directory import ModelDirectory
from ensembler_plugins.backbones.hub.pretrained_models import load_transformers_model, pool_tokens
from ensembler_plugins.backbones.image_preprocessing import ColorTransform

_TIMM_POOLING = {"avg": "avg", "max": "max", "cls": "token"}


def _load_timm_model(directory: ModelDirectory, pooling: Pooling | None, size: tuple[int, int]) -> torch.nn.Module:
    import timm

    config = directory.read_config()
    has_fixed_size = config.get("pretrained_cfg", config).get("fixed_input_size")
    model: Any = timm.create_model(
        f"local-dir:{directory.path}", pretrained=True, img_size=size if has_fixed_size else None
    )
    # Unlike the constructor's arguments, this keeps the pretrained normalization layers in their positions.
    model.reset_classifier(0, *([_TIMM_POOLING[pooling]] if pooling else []))
    return model


class _TransformersModel(torch.nn.Module):
    def __init__(self, directory: ModelDirectory, pooling: Pooling | None, is_default_size: bool) -> None:
        super().__init__()
        self.model, self.has_pooler = load_transformers_model(directory)
        self.pooling = pooling
        self.method = "get_image_features" if hasattr(self.model, "get_image_features") else "forward"
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name, _ in self.model.named_parameters()
        )
        if pooling == "cls" and not self.has_class_token:
            raise RecipeError(f"{directory.source} has no class token. Set `pooling` to avg or max.")
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(getattr(self.model, self.method)).parameters
        self.arguments = {"interpolate_pos_encoding": True} if can_interpolate and not is_default_size else {}

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        output = getattr(self.model, self.method)(pixel_values=pixels, **self.arguments)
        if not self.pooling and self.has_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        tokens = states.flatten(2).transpose(1, 2) if states.ndim == 4 else states
        return pool_tokens(tokens, self.pooling or ("cls" if self.has_class_token else "avg"))


class ImageModel(torch.nn.Module):
    """From float32 RGB `(batch, height, width, 3)` in 0-255 to `(batch, features)`."""

    def __init__(
        self,
        directory: ModelDirectory,
        colors: ColorTransform,
        pooling: Pooling | None,
        size: tuple[int, int],
        is_default_size: bool,
    ) -> None:
        super().__init__()
        self.size = size
        if directory.get_library() == "timm":
            self.model = _load_timm_model(directory, pooling, size)
        else:
            self.model = _TransformersModel(directory, pooling, is_default_size)
        self.matrix = torch.nn.Buffer(torch.tensor(colors.matrix, dtype=torch.float32))
        self.offset = torch.nn.Buffer(torch.tensor(colors.offset, dtype=torch.float32))
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model((images @ self.matrix + self.offset).permute(0, 3, 1, 2))

    def make_function(self, device: torch.device) -> ImageFunction:
        self.to(device)
        return lambda images: torch_runtime.run_module(self, {"images": np.asarray(images, np.float32)}, device)

    def export_graph(self) -> OnnxGraph:
        inputs = {"images": np.zeros((2, *self.size, 3), np.float32)}
        return OnnxGraph(torch_runtime.export_module(self, inputs, ("batch",)))
