"""Reading, decompression and decoding of text files, within the size limit."""

import bz2
import lzma
import os
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

from isal import igzip

from ensembler.errors import InputError
from ensembler.io.formats import limits

_MAX_SINGLE_PASS_BYTES = 256 * 1024**2
"""Larger compressed content is measured before it is held in memory."""
_CHUNK_BYTES = 256 * 1024
_MAX_DEFLATE_RATIO = 1032
_SIZE_FIELD_BYTES = 4
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")


def _read_declared_size(path: Path) -> int:
    """Return the gzip trailer's size field: the last member's size modulo 2**32, or 0 if that is impossible."""
    with path.open("rb") as file:
        compressed_size = file.seek(0, os.SEEK_END)
        file.seek(max(0, compressed_size - _SIZE_FIELD_BYTES))
        declared_size = int.from_bytes(file.read(), "little")
    return declared_size if declared_size <= _MAX_DEFLATE_RATIO * compressed_size else 0


def _read_limited(file: IO[bytes], path: Path, expected_size: int) -> bytes:
    """Read `file` in one pass if it has at most `expected_size` bytes. Otherwise measure it before buffering it."""
    if expected_size <= _MAX_SINGLE_PASS_BYTES:
        content = file.read(expected_size + 1)
        if len(content) <= expected_size:
            return content
        del content
    size = file.tell()
    while chunk := file.read(_CHUNK_BYTES):
        size += len(chunk)
        limits.check_limit(limits.MAX_TABLE_BYTES, size, "bytes when unpacked", path)
    file.seek(0)
    return file.read(size)


def _read_gzip(path: Path) -> bytes:
    with igzip.open(path) as file:  # ISA-L decompresses three times as fast as zlib.
        file.peek(1)  # Validates the gzip header.
        declared_size = _read_declared_size(path)
        if declared_size > limits.MAX_TABLE_BYTES:
            raise InputError(
                f"{path} has more than {limits.MAX_TABLE_BYTES:,} bytes when unpacked, which is the limit, "
                f"or is truncated: its gzip trailer declares {declared_size:,}."
            )
        return _read_limited(file, path, declared_size)


def check_archive_size(archive: zipfile.ZipFile, path: Path) -> None:
    size = sum(entry.file_size for entry in archive.infolist())
    limits.check_limit(limits.MAX_TABLE_BYTES, size, "bytes when unpacked", path)


def _read_zip(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        check_archive_size(archive, path)
        names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names):,} files, expected one table. Unpack it.")
        try:
            return archive.read(names[0])
        except RuntimeError as error:  # The file is encrypted, or its compression method is not implemented.
            raise InputError(f"{path} cannot be unpacked: {error}.") from None


def _read_stream(open_stream: Callable[[Path], Any], path: Path) -> bytes:
    with open_stream(path) as file:
        return _read_limited(file, path, min(_MAX_SINGLE_PASS_BYTES, limits.MAX_TABLE_BYTES))


DECOMPRESSORS: dict[str, Callable[[Path], bytes]] = {
    ".gz": _read_gzip,
    ".zip": _read_zip,
    ".bz2": partial(_read_stream, bz2.open),
    ".xz": partial(_read_stream, lzma.open),
}


def read_text_bytes(path: Path) -> bytes:
    """Return the content of `path` in UTF-8. Raise `InputError` above `limits.MAX_TABLE_BYTES`, before buffering it."""
    limits.check_limit(limits.MAX_TABLE_BYTES, path.stat().st_size, "bytes", path)
    data = DECOMPRESSORS.get(path.suffix.lower(), Path.read_bytes)(path)
    if data.isascii():
        return data
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"]
    return data.decode(encoding or "utf-8").encode()
