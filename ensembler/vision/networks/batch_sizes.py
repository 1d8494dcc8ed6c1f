"""The batch sizes that networks are compiled for. Importing this module loads neither JAX nor Keras."""

from ensembler.runtime import device

CPU_BATCH_SIZE = 16
_MIN_UNBATCHED_CPU_PIXELS = 192**2
"""From this size, a CPU is as fast image by image, so that one program serves both image sets and single requests."""
_MAX_DEVICE_BATCH_SIZE = 64
_MAX_DEVICE_PIXELS = 2**22


def compute_max_batch_size(pixel_count: int, max_pixels: int, max_batch_size: int) -> int:
    """Return the largest power of two for which the batch has at most `max_pixels` pixels."""
    return min(max_batch_size, 1 << max(0, (max_pixels // pixel_count).bit_length() - 1))


def choose_batch_size(pixel_count: int) -> int:
    """Return the batch size with the best throughput on the current device, for images of `pixel_count` pixels."""
    if not device.is_cpu_device():
        return compute_max_batch_size(pixel_count, _MAX_DEVICE_PIXELS, _MAX_DEVICE_BATCH_SIZE)
    return 1 if pixel_count >= _MIN_UNBATCHED_CPU_PIXELS else CPU_BATCH_SIZE
