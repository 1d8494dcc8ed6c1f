"""The options of the backbone `hf`. Importing this module does not load PyTorch."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from ensembler import Encoder, EnsemblerError, Location
from ensembler.errors import InputError, RecipeError
from ensembler.extend import (
    Array,
    ImageFunction,
    Modality,
    OnnxGraph,
    RecipeString,
    ResizeSpec,
    TextFunction,
    hash_json,
    require_extra,
    summarize_error,
)
from ensembler_plugins.backbones.hub.model_directory import ModelDirectory, download_model
from ensembler_plugins.backbones.image_preprocessing import ColorTransform

if TYPE_CHECKING:
    from ensembler_plugins.backbones.hub.image_models import ImageModel
    from ensembler_plugins.backbones.hub.text_models import TextModel

_PREFIX = "hf:"
_REPO_PATTERN = r"^(\w[\w.-]*/)?\w[\w.-]*(@[\w.-]+(/\w[\w.-]*)*)?$"
_REQUIRED_MODULES = ("torch", "timm", "transformers", "sentence_transformers", "onnxscript", "onnxruntime")


class HubEncoder(Encoder):
    """A model of timm, transformers or sentence-transformers, as `hf:OWNER/NAME` or `hf:DIRECTORY`."""

    name = "hf"
    supports_pooling = True

    repo: str | None = Field(None, pattern=_REPO_PATTERN, examples=["timm/resnet18.a1_in1k"])
    """`OWNER/NAME` on Hugging Face, with an optional `@REVISION`."""
    path: Location | None = None
    """A local model directory."""
    modality: Modality | None = None
    """The tower of a model that has two, such as CLIP. By default the image tower, unless the source has only text."""
    prompt: str | None = None
    """A prefix of every text. By default, the model's default prompt, if it has one."""
    max_length: int | None = Field(None, ge=2)
    """The number of tokens that a text is truncated to. By default, the model's limit."""
    trust: bool = False
    """Whether to run the model's own code, and to load pickled weights."""

    @model_validator(mode="after")
    def _validate_model_source(self) -> Self:
        if bool(self.repo) == bool(self.path):
            raise RecipeError("expected either `repo` (OWNER/NAME) or `path` (a model directory).")
        require_extra(_REQUIRED_MODULES, "torch", self._source)
        if self.path and not Path(self.path).is_dir():
            raise RecipeError(f"there is no model directory {self.path}.")
        self._directory.check_trust()
        if self.get_modality() not in (modalities := self._directory.list_modalities()):
            raise RecipeError(f"modality is {self.modality!r}, but {self._source} has only {modalities[0]!r}.")
        if "text" not in modalities and (self.prompt is not None or self.max_length):
            raise RecipeError(f"`prompt` and `max_length` apply to text, but {self._source} embeds images.")
        return self

    @classmethod
    def expand_shorthand(cls, value: Any) -> dict[str, Any] | None:
        if not (isinstance(value, str) and value.startswith(_PREFIX)):
            return None
        source = RecipeString(value.removeprefix(_PREFIX))
        source.directory = value.directory if isinstance(value, RecipeString) else Path.cwd()
        is_local = source and (not re.match(_REPO_PATTERN, source) or (source.directory / source).is_dir())
        return {"path": source} if is_local else {"repo": str(source)}

    @property
    def runs_code(self) -> bool:
        return self.trust

    @property
    def _source(self) -> str:
        return f"{_PREFIX}{self.repo or self.path}"

    @property
    def _directory(self) -> ModelDirectory:
        path = Path(self.path) if self.path else download_model(self.repo, self.trust)
        return ModelDirectory(path, self._source, self.trust)

    @cached_property
    def _image_preprocessing(self) -> tuple[ResizeSpec, ColorTransform]:
        from ensembler_plugins.backbones.hub.processors import load_preprocessing

        with self._translate_errors("has an unsupported image processor"):
            return load_preprocessing(self._directory)

    def _get_pinned_repo(self) -> str | None:
        """Return `OWNER/NAME@COMMIT`. A snapshot's directory is named after its commit."""
        return self.repo and f"{self.repo.partition('@')[0]}@{self._directory.path.name}"

    def dump_options(self) -> dict[str, Any]:
        return {**super().dump_options(), "repo": self._get_pinned_repo()}

    def weights_fingerprint(self) -> str:
        return hash_json(self._get_pinned_repo(), self.get_modality(), self.prompt, self.max_length)

    def get_name_prefix(self) -> str:
        model_name = Path(self.path).resolve().name if self.path else str(self.repo).partition("@")[0].split("/")[-1]
        return model_name + super().get_name_prefix().removeprefix(self.name)

    def get_modality(self) -> Modality:
        return self.modality or self._directory.list_modalities()[0]

    def with_default_modality(self, modality: Modality) -> Self:
        is_applicable = not self.modality and modality in self._directory.list_modalities()
        return self.model_copy(update={"modality": modality}) if is_applicable else self

    def get_default_size(self) -> tuple[int, int]:
        resize = self._image_preprocessing[0]
        return resize.height, resize.width

    def get_default_resize(self) -> ResizeSpec:
        return replace(self._image_preprocessing[0], height=0, width=0)

    def load_image_function(self, height: int, width: int) -> ImageFunction:
        return self._load_function((height, width))

    def load_text_function(self) -> TextFunction:
        return self._load_function(None)

    def to_onnx(self, size: tuple[int, int] | None = None) -> OnnxGraph:
        from ensembler_plugins.backbones.hub.torch_runtime import run_on_torch_thread

        return run_on_torch_thread(lambda: self._load_model(size).export_graph())

    def _load_function(self, size: tuple[int, int] | None) -> Callable[[Any], Array]:
        from ensembler_plugins.backbones.hub.torch_runtime import run_on_torch_thread, select_device

        device = select_device()
        with self._translate_errors("cannot be loaded"):
            function = run_on_torch_thread(lambda: self._load_model(size).make_function(device))

        def embed_batch(batch: Any) -> Array:
            with self._translate_errors(f"failed on the view {size[0]}x{size[1]}" if size else "failed on a text"):
                return run_on_torch_thread(partial(function, batch))

        return embed_batch

    def _load_model(self, size: tuple[int, int] | None) -> "ImageModel | TextModel":
        from ensembler_plugins.backbones.hub import image_models, text_models

        if size:
            colors, is_default_size = self._image_preprocessing[1], size == self.get_default_size()
            return image_models.ImageModel(self._directory, colors, self.pooling, size, is_default_size)
        if self._directory.get_library() == "sentence_transformers" and not self.pooling:
            return text_models.SentenceModel(self._directory, self.prompt, self.max_length)
        return text_models.TransformersModel(self._directory, self.prompt, self.max_length, self.pooling)

    @contextmanager
    def _translate_errors(self, problem: str) -> Iterator[None]:
        try:
            yield
        except EnsemblerError:
            raise
        except Exception as error:  # The libraries raise many exception types.
            raise InputError(f"{self._source} {problem}: {type(error).__name__}: {summarize_error(error)}.") from error
