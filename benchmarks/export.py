"""How closely exported ONNX files agree with `predict`, in an environment with only ONNX Runtime and NumPy.

python benchmarks/export.py pools PYTHON POOL.npz ...       the default blend, a stack and a rank blend of each pool
python benchmarks/export.py images PYTHON DIRECTORY RUN ... saved runs, on photographs at their original sizes

PYTHON is that environment's interpreter.
"""

import argparse
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import ensembler
from pool_files import infer_task, load_splits
from tables import print_header, print_row

MAX_ROW_COUNT, MAX_CANDIDATE_COUNT, MAX_IMAGE_COUNT = 5000, 30, 24
SCRIPT = """
import numpy as np, onnxruntime
session, arrays = onnxruntime.InferenceSession("model.onnx"), list(np.load("inputs.npz").values())
names = [entry.name for entry in session.get_inputs()]
batches = [dict(zip(names, arrays[start:])) for start in range(0, len(arrays), len(names))]
np.save("outputs.npy", np.concatenate([session.run(None, batch)[0] for batch in batches]))
"""


def measure_export(result: ensembler.Result, arrays: list[np.ndarray], expected: np.ndarray, python: Path) -> list[str]:
    """Returns the largest difference and the export's CPU time. `arrays` holds the inputs of each batch in turn."""
    with TemporaryDirectory() as directory:
        start = time.process_time()
        result.export(Path(directory, "model.onnx"))
        seconds = time.process_time() - start
        np.savez(Path(directory, "inputs.npz"), *arrays)
        subprocess.run([python.absolute(), "-I", "-c", SCRIPT], cwd=directory, check=True)
        return [f"{np.abs(np.load(Path(directory, 'outputs.npy')) - expected).max():.1e}", f"{seconds:.1f} s"]


def measure_pools(arguments: argparse.Namespace) -> None:
    print_header("Pool", "Search", "Stacker", "Largest prediction", "Largest difference", "Export")
    for path in arguments.paths:
        pool, y, test_pool, _ = load_splits(path)[0]
        task = infer_task(pool, y)
        metric = "rmse" if task == "regression" else "log_loss"
        settings = {"default": {"metric": metric}, "stack": {"metric": metric, "search": "stack"}}
        settings |= {"rank": {"metric": "roc_auc", "space": "rank"}} if task == "binary" else {}
        for title, options in settings.items():
            result = ensembler.blend(
                pool[:MAX_CANDIDATE_COUNT, :MAX_ROW_COUNT], y[:MAX_ROW_COUNT], holdout=0, **options
            )
            members = {name: test_pool[int(name)].astype(np.float32) for name in result.weights}
            expected, has_stacker = result.predict(members), "yes" if result.record.finish.stacker else "no"
            cells = measure_export(result, list(members.values()), expected, arguments.python)
            print_row(path.stem, title, has_stacker, f"{expected.max():.3g}", *cells)


def measure_images(arguments: argparse.Namespace) -> None:
    directory, *runs = arguments.paths
    paths = sorted(directory.rglob("*.jpg"))
    paths = paths[:: max(1, len(paths) // MAX_IMAGE_COUNT)][:MAX_IMAGE_COUNT]
    arrays = [np.asarray(Image.open(path).convert("RGB"), np.float32)[None] for path in paths]
    print_header("Run", "Members", "Largest difference", "Export")
    for run in runs:
        result = ensembler.load(run)
        cells = measure_export(result, arrays, result.predict(paths), arguments.python)
        print_row(run.name, ", ".join(result.weights), *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["pools", "images"])
    parser.add_argument("python", type=Path)
    parser.add_argument("paths", type=Path, nargs="+")
    parsed = parser.parse_args()
    (measure_pools if parsed.kind == "pools" else measure_images)(parsed)
