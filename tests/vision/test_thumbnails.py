import re
from base64 import b64decode
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

import ensembler
from zoo_samples import save_image


class MeanColor(ensembler.Encoder):
    name = "mean_color"

    def load_image_function(self, height, width):
        return lambda images: images.mean(axis=(1, 2))


def run_on_gray_images():
    """Each image's name is its gray level."""
    for level in range(10, 250, 12):
        save_image(f"images/{'dark' if level < 128 else 'light'}/{level}.png", np.full((300, 400, 3), level, np.uint8))
    registry = ensembler.Registry.installed()
    registry.add(MeanColor)
    recipe = {"candidates": {"use": "images", "path": "images", "backbones": "mean_color"}, "metric": "log_loss"}
    return ensembler.run(recipe, registry=registry)


def read_thumbnails(result):
    page = (result.save("run") / "report.html").read_text()
    rows = re.findall(r">(\d+)\.png<.*?base64,([^\"]+)", page)
    return {int(level): Image.open(BytesIO(b64decode(data))) for level, data in rows}


def test_report_shows_thumbnail_of_each_worst_row():
    thumbnails = read_thumbnails(run_on_gray_images())
    assert len(thumbnails) == 15
    for level, image in thumbnails.items():
        assert image.size == (192, 144) and abs(np.mean(image) - level) <= 2


def test_report_omits_thumbnails_of_deleted_images():
    result = run_on_gray_images()
    for path in Path("images/dark").iterdir():
        path.unlink()
    assert min(read_thumbnails(result)) > 128
