"""Input size limits. Each is far above realistic use, so exceeding one indicates a mistake."""

from ensembler.errors import InputError

MAX_FILES = 200_000
MAX_CLASSES = 25_000
MAX_COLUMNS = 50_000
MAX_TABLE_BYTES = 2 * 1024**3
"""Per table, after decompression. A `.npy` file is memory-mapped and has no limit."""


def check_limit(limit: int, actual: int, unit: str, origin: object) -> None:
    if actual > limit:
        raise InputError(f"{origin} has more than {limit:,} {unit}, which is the limit.")
