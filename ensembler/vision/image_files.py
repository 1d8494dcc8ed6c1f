"""Hashes and validates image files before inference or training starts."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from ensembler.cache.resumable_array import VisionCache
from ensembler.errors import InputError
from ensembler.runtime.progress import Progress, report_progress
from ensembler.runtime.subprocesses import open_invoker
from ensembler.runtime.threads import map_with_prefetch
from ensembler.utils import hashing
from ensembler.utils.messages import format_list, pluralize
from ensembler.vision.decoding import measure_extrema
from ensembler.vision.pixel_format import Extrema, PixelFormat

R = TypeVar("R")

_FILES_PER_TASK = 64
_MAX_REPORTED_ERRORS = 10


@dataclass(frozen=True)
class ImageFiles:
    """Validated images in row order, with their content digests."""

    paths: tuple[Path, ...]
    digests: tuple[str, ...]
    pixel_format: PixelFormat

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def cache_key(self) -> str:
        return hashing.hash_json(self.pixel_format.model_dump(), *self.digests)

    def select_rows(self, rows: Iterable[int]) -> "ImageFiles":
        paths, digests = zip(*((self.paths[row], self.digests[row]) for row in rows), strict=True)
        return replace(self, paths=paths, digests=digests)


def _map_catching_errors(
    function: Callable[..., R], argument_tuples: Sequence[tuple[Any, ...]]
) -> list[R | InputError]:
    def try_call(args: tuple[Any, ...]) -> R | InputError:
        try:
            return function(*args)
        except InputError as error:
            return error.with_traceback(None)

    return list(map(try_call, argument_tuples))


def map_with_progress(
    stage: Literal["reading", "checking"],
    function: Callable[..., R],
    argument_tuples: Sequence[tuple[Any, ...]],
    allow_subprocesses: bool = True,
) -> Iterator[R | InputError]:
    starts = range(0, len(argument_tuples), _FILES_PER_TASK)
    with open_invoker(len(argument_tuples) if allow_subprocesses else 0) as invoke:
        results = map_with_prefetch(
            lambda start: invoke(_map_catching_errors, function, argument_tuples[start : start + _FILES_PER_TASK]),
            starts,
        )
        for start, batch in zip(starts, results, strict=True):
            report_progress(Progress(stage, start + len(batch), len(argument_tuples)))
            yield from batch


def combine_image_errors(errors: Sequence[object], hint: str | None = None) -> InputError:
    is_truncated = len(errors) > _MAX_REPORTED_ERRORS
    summary = [f"In total, {pluralize(len(errors), 'image')} cannot be read."] if is_truncated else []
    return InputError("\n".join([*map(str, errors[:_MAX_REPORTED_ERRORS]), *summary, *filter(None, [hint])]))


def _check_image(path: Path, digest: str | InputError, pixel_format: PixelFormat) -> Extrema | None:
    if isinstance(digest, InputError):
        raise digest
    return measure_extrema(path, digest, pixel_format)


def validate_images(
    paths: Sequence[Path], cache: VisionCache, pixel_format: PixelFormat, hint: str | None = ""
) -> tuple[ImageFiles, dict[Path, Extrema]]:
    """Return the images that can be decoded, and the extrema of those with more than 8 bits per channel.

    An invalid file raises `InputError` with `hint`, or is skipped if `hint` is None.
    """
    digests = list(map_with_progress("reading", hashing.hash_file, [(path,) for path in paths]))
    key = hashing.hash_json("extrema", pixel_format.version, pixel_format.clip, *map(str, digests))
    record_path = cache.reserve_path(key, ".mark")

    cached_extrema = None
    with suppress(OSError, ValueError):
        cached_extrema = json.loads(record_path.read_bytes())
    files = [(path, digest, pixel_format) for path, digest in zip(paths, digests, strict=True)]
    results = cached_extrema or list(map_with_progress("checking", _check_image, files))
    errors = [str(result) for result in results if isinstance(result, InputError)]
    if errors and (hint is not None or len(errors) == len(paths)):
        raise combine_image_errors(errors, hint)
    if not (errors or cached_extrema):
        with suppress(OSError):
            record_path.write_text(json.dumps(results))
    valid_rows = [row for row, result in enumerate(results) if not isinstance(result, InputError)]
    images = ImageFiles(tuple(paths), tuple(map(str, digests)), pixel_format).select_rows(valid_rows)
    return images, {
        paths[row]: (result[0], result[1]) for row in valid_rows if isinstance(result := results[row], list | tuple)
    }


def describe_skipped_files(reason: str, paths: Sequence[Path], root: Path) -> list[str]:
    """Return a list with one note, or an empty list if there are no `paths`."""
    names = [path.relative_to(root) for path in paths]
    return [f"Left out {pluralize(len(names), 'file')} ({reason}): {format_list(names)}."] if names else []
