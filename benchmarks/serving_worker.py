"""The processes that serving.py times.

python serving_worker.py embed REPOSITORY IMAGES OUT.onnx OUT.npy    export timm's model, and embed with ONNX Runtime
python serving_worker.py predict MODEL.onnx IMAGE                    load that model, and run it on one image
python serving_worker.py latency RUN MODEL.onnx IMAGES               the median milliseconds of both sides
"""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

BATCH_SIZE = 4
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255


def load_batch(paths: list) -> dict[str, np.ndarray]:
    images = [Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR) for path in paths]
    return {"images": ((np.array(images, np.float32) - MEAN) / DEVIATION).transpose(0, 3, 1, 2)}


def embed_directory(repository: str, directory: str, model_path: str, output_path: str) -> None:
    """Each core decodes and runs its own batches, which is faster than one session on all the cores."""
    start_time = time.perf_counter()
    os.environ["HF_HUB_OFFLINE"] = "1"
    import timm
    import torch

    model = timm.create_model(f"hf_hub:{repository}", pretrained=True, num_classes=0).eval()
    options = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(model, torch.zeros(1, 3, 224, 224), model_path, **options)
    print(time.perf_counter() - start_time)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path, session_options)
    paths = sorted(Path(directory).glob("*/*.jpg"))
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        features = list(threads.map(lambda batch: session.run(None, load_batch(batch))[0], batches))
    np.save(output_path, np.concatenate(features))


def predict_image(model_path: str, image_path: str) -> None:
    onnxruntime.InferenceSession(model_path).run(None, load_batch([image_path]))


def measure_latency(run_directory: str, model_path: str, directory: str) -> None:
    import ensembler

    result, session = ensembler.load(run_directory), onnxruntime.InferenceSession(model_path)
    paths = sorted(Path(directory).glob("*/*.jpg"))
    inputs = load_batch(paths[:1])
    functions = {"predict": result.predict, "peer": lambda path: session.run(None, inputs)}
    milliseconds = {name: [] for name in functions}
    for name, function in 2 * list(functions.items()):
        time.sleep(0.5)  # The other side's threads stop spinning.
        for path in paths:
            start_time = time.perf_counter()
            function(path)
            milliseconds[name].append(1000 * (time.perf_counter() - start_time))
    print(json.dumps({name: statistics.median(values) for name, values in milliseconds.items()}))


if __name__ == "__main__":
    {"embed": embed_directory, "predict": predict_image, "latency": measure_latency}[sys.argv[1]](*sys.argv[2:])
