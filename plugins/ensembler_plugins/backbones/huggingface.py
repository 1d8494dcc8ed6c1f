"""Weights from Hugging Face, downloaded on first use."""

from contextlib import suppress
from pathlib import Path

from ensembler.errors import InputError
from ensembler.extend import summarize_error

WEIGHTS_FILE = "model.safetensors"


def download_file(source: str, name: str, hint: str) -> Path:
    """Use the cached file if there is one, so that later runs work offline."""
    import huggingface_hub

    repo, _, revision = source.partition("@")
    try:
        with suppress(FileNotFoundError):
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision or None, local_files_only=True))
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision or None))
    except Exception as error:  # Its HTTP library, and so its exception types, differ between releases.
        cause = summarize_error(error)
        raise InputError(f"{name} of hf:{source} could not be downloaded: {cause}. {hint}") from error


def download_optional_file(source: str, name: str, hint: str) -> Path | None:
    """Return None if the repository has no file `name`. A failed download is still an error."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repo, _, revision = source.partition("@")
    cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision or None)
    if not isinstance(cached, str | None):  # The hub's cache has recorded that the file does not exist.
        return None
    try:
        return download_file(source, name, hint)
    except InputError as error:
        if isinstance(error.__cause__, EntryNotFoundError) and not isinstance(error.__cause__, LocalEntryNotFoundError):
            return None
        raise
