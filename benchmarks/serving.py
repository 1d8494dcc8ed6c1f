"""Image embedding and prediction beside timm and ONNX Runtime, on the same weights at 224x224.

python benchmarks/serving.py IMAGES [--backbones NAME ...] [--count N]

IMAGES is a directory with one subdirectory of JPEGs per class. It needs the extras `torch` and `onnx`.
Every figure comes from a new process, and the weights are downloaded before any is taken.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub.constants
import numpy as np

from zoo_data import compute_relative_error

REPOSITORIES = {
    "EfficientNetB0": "timm/efficientnet_b0.ra_in1k",
    "ResNet18": "timm/resnet18.a1_in1k",
    "ResNet50": "timm/resnet50.a1_in1k",
    "ConvNeXtTiny": "timm/convnext_tiny.fb_in1k",
}
WORKER = Path(__file__).with_name("serving_worker.py")
TRAINING_IMAGE_COUNT = 24


def time_python(*arguments: object) -> tuple[float, float, str]:
    """Return the wall seconds, the CPU seconds and the output of a new Python process."""
    start_cpu_seconds, start_time = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    seconds = time.perf_counter() - start_time
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds, process.stdout


def copy_images(source: Path, count: int, destination: Path) -> Path:
    """Copy `count` evenly spaced images, so that every class has some."""
    paths = sorted(source.glob("*/*.jpg"))
    for index in np.unique(np.linspace(0, len(paths) - 1, count, dtype=int)):
        (destination / paths[index].parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(paths[index], destination / paths[index].relative_to(source))
    return destination


def write_recipe(name: str, images: Path) -> Path:
    backbone = {"use": name, "weights": f"hf:{REPOSITORIES[name]}"}
    recipe = {"candidates": {"use": "images", "path": str(images), "backbones": [backbone]}, "metric": "accuracy"}
    (path := images.with_suffix(".yaml")).write_text(json.dumps(recipe))
    return path


def benchmark_embedding(name: str, images: Path, scratch: Path) -> None:
    seconds, cpu_seconds, _ = time_python(
        "-m", "ensembler", "embed", write_recipe(name, images), "--out", scratch / "out"
    )
    peer_seconds, peer_cpu_seconds, output = time_python(
        WORKER, "embed", REPOSITORIES[name], images, scratch / "peer.onnx", scratch / "peer.npy"
    )
    features = np.load(next((scratch / "out").glob("*.npy")))
    print(
        f"  embedding {len(features):,} images, whole command, cold cache: {seconds:.1f} s ({cpu_seconds:.1f} CPU s); "
        f"timm and ONNX Runtime {peer_seconds:.1f} s ({peer_cpu_seconds:.1f} CPU s), of which {float(output):.1f} s "
        f"to import and export: {peer_seconds / seconds:.2f}x as fast (target: above 1); "
        f"relative error {compute_relative_error(features, np.load(scratch / 'peer.npy')):.0e}"
    )


def benchmark_prediction(name: str, images: Path, scratch: Path) -> None:
    run_directory, image_path = scratch / "run", next(images.glob("*/*.jpg"))
    time_python("-m", "ensembler", "run", write_recipe(name, images), "--out", run_directory)
    timings = json.loads(time_python(WORKER, "latency", run_directory, scratch / "peer.onnx", images)[2])
    (cost,) = (float(path.read_text()) for path in scratch.glob("cache/ensembler/embeddings/*.cost"))
    print(
        f"  warm predict of one file: {timings['predict']:.1f} ms (measured cost: {cost:g} ms); ONNX Runtime without "
        f"decoding {timings['peer']:.1f} ms: {timings['predict'] / timings['peer']:.2f}x the time (target: at most 1.5)"
    )
    script = "import sys, ensembler; ensembler.load(sys.argv[1]).predict(sys.argv[2])"
    seconds, cpu_seconds, _ = sorted(time_python("-c", script, run_directory, image_path) for _ in range(3))[1]
    peer_seconds = sorted(time_python(WORKER, "predict", scratch / "peer.onnx", image_path) for _ in range(3))[1][0]
    print(
        f"  new process, load and first prediction, warm cache: {seconds:.2f} s ({cpu_seconds:.2f} CPU s; target: "
        f"at most 3); ONNX Runtime {peer_seconds:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--backbones", nargs="+", choices=REPOSITORIES, default=["EfficientNetB0", "ResNet18"])
    parser.add_argument("--count", type=int, default=1000, help="the number of images to embed")
    arguments = parser.parse_args()
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)  # It would follow XDG_CACHE_HOME.
    for name in arguments.backbones:
        for file_name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(REPOSITORIES[name], file_name)
        with TemporaryDirectory() as directory:
            scratch = Path(directory)
            os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
            print(name, flush=True)
            benchmark_embedding(name, copy_images(arguments.images, arguments.count, scratch / "images"), scratch)
            benchmark_prediction(name, copy_images(arguments.images, TRAINING_IMAGE_COUNT, scratch / "train"), scratch)


if __name__ == "__main__":
    main()
