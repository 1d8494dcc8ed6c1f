"""Downloads a model's files, and determines from them which library runs it. This imports none of those libraries."""

import json
from dataclasses import dataclass
from functools import cache, partialmethod
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ensembler.errors import InputError
from ensembler.extend import Modality, summarize_error

Library: TypeAlias = Literal["timm", "transformers", "sentence_transformers"]

TRUST_HINT = "If you trust its source, set the backbone's option `trust: true`."
UNSET_MAX_LENGTH = 10**9
"""A tokenizer without a limit reports a larger one."""
_SAFE_WEIGHTS_FILES = ("model.safetensors", "model.safetensors.index.json")
_SAFE_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "model.safetensors", "model-*.safetensors")
_MODULE_WEIGHTS_PATTERN = "*/model.safetensors"
_PROGRESS_DELAY_SECONDS = 2
"""Cached files need no progress bar."""
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pkl", ".ckpt", ".tar")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")


def _has_safe_weights(directory: Path) -> bool:
    return any((directory / name).exists() for name in _SAFE_WEIGHTS_FILES)


@cache
def download_model(source: str, trust: bool) -> Path:
    """Return the snapshot of `OWNER/NAME[@REVISION]`. Code and pickles are downloaded only with `trust`."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import tqdm

    repo, _, revision = source.partition("@")

    class DelayedProgressBar(tqdm):
        __init__ = partialmethod(tqdm.__init__, delay=_PROGRESS_DELAY_SECONDS)

    def download_files(*patterns: str) -> Path:
        directory = huggingface_hub.snapshot_download(
            repo, revision=revision or None, allow_patterns=list(patterns), tqdm_class=DelayedProgressBar
        )
        return Path(directory)

    try:
        trusted_patterns = ("*.py", "*/pytorch_model.bin") if trust else ()
        directory = download_files(*_SAFE_PATTERNS, _MODULE_WEIGHTS_PATTERN, *trusted_patterns)
        return download_files("pytorch_model*.bin") if trust and not _has_safe_weights(directory) else directory
    except Exception as error:  # Its HTTP library, and so its exception types, differ between releases.
        raise InputError(
            f"hf:{source} could not be downloaded: {summarize_error(error)}. Check the name and the connection, "
            "log in with `hf auth login` for a private model, or give a local directory, as in hf:./model."
        ) from error


def read_json_file(path: Path, default: Any) -> Any:
    """Return `default` if the file does not exist. Otherwise its content must have the type of `default`."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else default
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {summarize_error(error)}.") from None
    if not isinstance(content, type(default)):
        raise InputError(f"{path} holds a {type(content).__name__}; expected a {type(default).__name__}.")
    return content


@dataclass(frozen=True)
class ModelDirectory:
    """A model's local files. `source` names the model in messages."""

    path: Path
    source: str
    trust: bool

    def read_config(self) -> dict[str, Any]:
        return read_json_file(self.path / "config.json", {})

    def _read_modules(self) -> list[dict[str, Any]]:
        return read_json_file(self.path / "modules.json", [])

    def get_library(self) -> Library:
        if self._read_modules():
            return "sentence_transformers"
        if "architecture" in (config := self.read_config()):
            return "timm"
        if "model_type" in config:
            return "transformers"
        raise InputError(
            f"{self.source} has no config.json of timm or transformers, and no modules.json of sentence-transformers."
        )

    def list_modalities(self) -> list[Modality]:
        """Return both modalities for a model with two towers, such as CLIP."""
        if (library := self.get_library()) != "transformers":
            return ["image" if library == "timm" else "text"]
        files: dict[Modality, tuple[str, ...]] = {"image": _PROCESSOR_FILES, "text": _TOKENIZER_FILES}
        if modalities := [key for key, names in files.items() if any((self.path / name).exists() for name in names)]:
            return modalities
        raise InputError(
            f"{self.source} has neither a preprocessor_config.json nor a tokenizer, so its preprocessing is unknown. "
            "Save its image processor or tokenizer in the same directory."
        )

    def check_trust(self) -> None:
        """Without `trust`, reject a model that has its own code, or weights only as a pickle."""
        if self.trust:
            return
        modules = self._read_modules()
        has_custom_module = any(not module["type"].startswith("sentence_transformers.") for module in modules)
        if "auto_map" in self.read_config() or has_custom_module:
            raise InputError(f"{self.source} runs Python code of its own. {TRUST_HINT}")
        directories = [self.path / module["path"] for module in modules] or [self.path]
        unsafe_directories = [directory for directory in directories if not _has_safe_weights(directory)]
        if directories[0] in unsafe_directories or any(
            file.suffix in _PICKLE_SUFFIXES for directory in unsafe_directories for file in directory.glob("*")
        ):
            raise InputError(
                f"{self.source} lacks model.safetensors, and pickled weights can execute arbitrary code. {TRUST_HINT} "
                "For an ONNX model, give the path of its .onnx file instead."
            )
