"""`embed`: extracts image embeddings from a recipe, and optionally saves them to a directory."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from threading import Event
from typing import IO, Any

import numpy as np
import polars as pl

from ensembler.cache.resumable_array import VisionCache
from ensembler.data.option_aliases import EMBED_OPTIONS
from ensembler.data.options import as_tuple
from ensembler.data.pool import Array, Task
from ensembler.errors import RecipeError
from ensembler.io.dataset import FileWriter
from ensembler.io.embeddings.embed_directory import EMBED_RECORD_FILE
from ensembler.io.output_directory import DirectorySpec, check_output_directory, write_directory
from ensembler.io.tabular.label_encoding import parse_number
from ensembler.io.writers import escape_formula
from ensembler.recipe.builtin import list_builtin_recipes
from ensembler.recipe.schema import Recipe
from ensembler.recipe.validation import open_recipe_file, reject_unknown_keywords, validate_document
from ensembler.recipe.yaml_document import RecipeDocument, convert_paths_to_strings
from ensembler.registry import Registry
from ensembler.runtime.execution_options import ExecutionOptions
from ensembler.runtime.progress import ProgressCallback
from ensembler.scoring.metric import Metric
from ensembler.vision.extraction import extract_embeddings
from ensembler.vision.image_labels import ImageRows
from ensembler.vision.image_source import ImageOptions

EmbedPath = str | PathLike[str]

_EMBED_DIRECTORY_SPEC = DirectorySpec(
    EMBED_RECORD_FILE, (EMBED_RECORD_FILE,), "`embed` did not write", "earlier embeddings"
)


class _Unset:
    def __repr__(self) -> str:
        return "<from recipe>"


_UNSET: Any = _Unset()
"""The default of keywords for which None is a valid override."""


class _EmbedRecipe(Recipe):
    """A recipe that stops at the embeddings, so it needs no metric."""

    metric: Metric | None = None  # type: ignore[assignment]


class ImageEmbeddings(Mapping[str, Array]):
    """An ordered mapping from candidate name to a memory-mapped float32 array `(rows, width)`."""

    def __init__(self, names: Sequence[str], values: Sequence[Array], rows: ImageRows, test: "ImageEmbeddings | None"):
        self._indices = {name: index for index, name in enumerate(names)}
        self._values = values
        self.rows = rows
        self.ids: list[str] = rows.ids.to_list()
        self.notes = rows.notes
        self.test = test
        """The test images' embeddings, if any."""

    def __getitem__(self, name: str) -> Array:
        return self._values[self._indices[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"<Embeddings: {len(self)} candidates of {len(self.ids):,} images>"

    @property
    def labels(self) -> Array | None:
        """Each row's class name or target values, or None for unlabeled images."""
        if (labels := self.rows.labels) is None:
            return None
        return np.array(labels.classes)[labels.y] if labels.task in ("binary", "multiclass") else labels.y


def _escape_cells(cells: Sequence[str]) -> list[str]:
    return [cell if parse_number(cell) is not None else escape_formula(cell) for cell in cells]


def _build_row_table(embeddings: ImageEmbeddings) -> pl.DataFrame:
    """The columns: ids, then any labels, then any sample metadata."""
    layout, labels, values = embeddings.rows.layout, embeddings.rows.labels, embeddings.labels
    columns: list[tuple[str, Any]] = [
        ((*as_tuple(layout.id if layout else None), "id")[0], _escape_cells(embeddings.ids))
    ]
    if layout and labels and values is not None:
        names = labels.classes if values.ndim == 2 else layout.target if len(layout.target) == 1 else ["label"]
        for name, column in zip(names, values.reshape(len(values), -1).T, strict=True):
            columns.append((name, _escape_cells(column.tolist()) if column.dtype.kind == "U" else column))
        sample_metadata = {"weight": labels.weights, "group": labels.groups, "fold": labels.folds, "time": labels.times}
        existing_columns = dict(columns)
        columns += [
            (f"{name}_" if name in existing_columns else name, column)
            for name, column in sample_metadata.items()
            if column is not None
        ]
    return pl.DataFrame({escape_formula(name): column for name, column in columns})


def _build_array_writers(embeddings: ImageEmbeddings, table_name: str) -> dict[str, FileWriter]:
    def save_array(name: str, file: IO[bytes]) -> None:
        np.save(file, embeddings[name], allow_pickle=False)

    return {
        **{f"{name}.npy": partial(save_array, name) for name in embeddings},
        table_name: _build_row_table(embeddings).write_csv,
    }


def _save_embeddings(
    embeddings: ImageEmbeddings, source: ImageOptions, output_directory: Path, check_directory: Callable[[Path], None]
) -> None:
    files = _build_array_writers(embeddings, "labels.csv" if embeddings.rows.labels else "ids.csv")
    if embeddings.test:
        files |= {f"test/{name}": write for name, write in _build_array_writers(embeddings.test, "ids.csv").items()}
    record = {
        "format": 1,
        "rows": len(embeddings.ids),
        "widths": {name: values.shape[1] for name, values in embeddings.items()},
        "candidates": source.model_dump(mode="json"),
        "notes": embeddings.notes,
        "ids": embeddings.ids,
        "test_ids": embeddings.test.ids if embeddings.test else None,
        "files": list(files),
    }
    write_directory(
        output_directory,
        {**files, EMBED_RECORD_FILE: lambda file: file.write(json.dumps(record, indent=1).encode())},
        check_directory,
    )


def _load_embed_document(recipe: EmbedPath | Mapping[str, Any], trust: bool) -> RecipeDocument:
    if isinstance(recipe, Mapping):
        return RecipeDocument(convert_paths_to_strings(recipe))
    path = fspath(recipe)
    if Path(path).is_dir() and path not in list_builtin_recipes() and not Path(path, "recipe.yaml").is_file():
        return RecipeDocument({"candidates": {"use": "images", "path": path}})
    return open_recipe_file(path, trust)


@reject_unknown_keywords
def embed(
    recipe: EmbedPath | Mapping[str, Any],
    *overrides: str,
    backbones: Any = _UNSET,
    views: Mapping[str, Any] | Sequence[Mapping[str, Any]] = _UNSET,
    path: EmbedPath = _UNSET,
    test: EmbedPath | Sequence[EmbedPath] | None = _UNSET,
    skip_invalid: bool = _UNSET,
    pixel_range: tuple[float, float] | None = _UNSET,
    background: int | None = _UNSET,
    use: str = _UNSET,
    train: None = _UNSET,
    labels: EmbedPath | None = None,
    id: str | Sequence[str] | None = _UNSET,
    target: str | Sequence[str] | None = _UNSET,
    weight: str | None = _UNSET,
    group: str | None = _UNSET,
    fold: str | None = _UNSET,
    time: str | None = _UNSET,
    ignore_split_columns: bool = _UNSET,
    task: Task | None = _UNSET,
    positive: str | None = _UNSET,
    device: str = _UNSET,
    cluster: str | None = _UNSET,
    out: EmbedPath | None = None,
    overwrite: bool = False,
    trust: bool = False,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
    executor: Executor | None = None,
    registry: Registry | None = None,
) -> ImageEmbeddings:
    """Extract image embeddings with each backbone at each view.

    A keyword overrides the recipe's key of that name, even with None.

    Args:
        recipe: A directory of images, a recipe's YAML file, a built-in recipe's name, or a mapping.
        *overrides: `KEY=VALUE` strings for any recipe key.
        backbones: One or a list of: a name, a mapping `{"use": name, **options}`, a `Backbone`, `hf:OWNER/NAME`, a
            Keras model, a `.keras` or `.onnx` file, or a function from a batch to features.
        views: A grid of test-time augmentations, such as `{"size": [160, 224], "flip": [False, True]}`, or a list of
            grids. Default: each backbone's native input size.
        path: The image directory: one subdirectory per class, or the files that `labels` names.
        test: Directories or files of test images.
        skip_invalid: Skip unreadable images under `path` instead of raising `InputError`.
        pixel_range: The values of black and white in images with more than 8 bits per channel.
        background: The gray level on which transparent pixels are composited. None discards the alpha channel.
        use: The name of the image source.
        train: None removes the recipe's `train` section, which `embed` rejects.
        labels: A table of file names and labels.
        id, target, weight, group, fold, time, ignore_split_columns, task, positive: How to read it, as in `blend`.
        device, cluster: As in `concat`.
        out: The output directory, with one `.npy` file per candidate. By default only the cache is written.
        overwrite, trust, progress, cancel, executor, registry: As in `run`.

    Returns:
        A mapping from candidate name to a float32 array `(rows, width)`, which `concat` accepts. It also has the
        rows' `ids` and `labels`, and the test images' embeddings in `test`.

    Examples:
        >>> import ensembler
        >>> backbone = {"use": "ResNet18", "weights": "random"}
        >>> embeddings = ensembler.embed("images", backbones=backbone, views={"size": 32})
        >>> list(embeddings), embeddings["ResNet18_32x32"].shape[1]
        (['ResNet18_32x32'], 512)
    """
    arguments = {**locals(), "labels": _UNSET if labels is None else labels}
    document = _load_embed_document(recipe, trust)
    for override in overrides:
        document.apply_override(override)
    for name, alias in EMBED_OPTIONS.items():
        if arguments[name] is not _UNSET:
            document.set_value(tuple(alias.key.split(".")), convert_paths_to_strings(arguments[name]), "")
    validated_recipe = validate_document(_EmbedRecipe, document, registry or Registry.installed())
    source = validated_recipe.candidates
    if not isinstance(source, ImageOptions):
        raise RecipeError(f"{document.name or 'The recipe'} has no images to embed: its candidates are {source.name}.")
    if source.has_training:
        raise RecipeError("Trained backbones give predictions, not embeddings. Use `run`, or remove `train`.")
    output_directory = None if out is None else Path(out).expanduser().resolve()
    inputs = [Path(path) for path in (validated_recipe.labels.path, validated_recipe.submission.sample) if path]
    check_directory = partial(check_output_directory, overwrite=overwrite, inputs=inputs, kind=_EMBED_DIRECTORY_SPEC)
    if output_directory:
        check_directory(output_directory)

    cache, candidates = VisionCache(), source.list_candidates()
    with ExecutionOptions(progress, cancel, executor).enable_context(validated_recipe.device, validated_recipe.cluster):
        train_rows, test_rows = source.load_image_rows(
            validated_recipe.labels,
            validated_recipe.submission,
            validated_recipe.metric and validated_recipe.metric.requirements,
            cache,
        )
        values = extract_embeddings(
            candidates, [rows.images for rows in (train_rows, test_rows) if rows], cache, output_directory
        )
    names = [candidate.name for candidate in candidates]
    test_embeddings = test_rows and ImageEmbeddings(names, values[1], test_rows, None)
    embeddings = ImageEmbeddings(names, values[0], train_rows, test_embeddings)
    if output_directory:
        _save_embeddings(embeddings, source, output_directory, check_directory)
    return embeddings
