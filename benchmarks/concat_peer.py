"""The default concat with its check, against one `LogisticRegressionCV` on all the embeddings.

Usage: concat_peer.py FILE[:ROWS] ...

Each FILE is an `.npz` of class labels `y` and one matrix for each embedding. With ROWS, both sides train on a random
sample of that many rows and are tested on the rest.
"""

import sys
import time
import warnings

import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from processes import preload_function, time_call


def time_wall_and_cpu(function, *arguments, **options):
    start_time = time.process_time()
    seconds, value = time_call(function, *arguments, **options)
    return np.array([seconds, time.process_time() - start_time]), value


def compare_with_peer(argument):
    path, _, row_count = argument.partition(":")
    pool = dict(np.load(path))
    y = np.unique(pool.pop("y"), return_inverse=True)[1]
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [int(row_count or len(y))])
    x, training_pool = np.hstack(list(pool.values())), {name: values[train] for name, values in pool.items()}
    our_times, result = time_wall_and_cpu(preload_function("concat"), training_pool, y[train], metric="accuracy")
    with warnings.catch_warnings(action="ignore"):
        peer = make_pipeline(StandardScaler(), LogisticRegressionCV())
        peer_times, _ = time_wall_and_cpu(peer.fit, x[train], y[train])
    print(f"{argument}: {len(train)} x {x.shape[1]}, {y.max() + 1} classes, held out {result.held_out.ensemble:.4f}")
    for clock, our_seconds, peer_seconds in zip(("wall", "CPU"), our_times, peer_times, strict=True):
        print(
            f"  {clock} time: {our_seconds:.1f} s against {peer_seconds:.1f} s, {peer_seconds / our_seconds:.1f}x",
            flush=True,
        )
    if len(test):
        predicted = result.predict_labels({name: pool[name][test] for name in result.weights})
        print(f"  test accuracy: {np.mean(predicted == y[test]):.4f} against {peer.score(x[test], y[test]):.4f}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compare_with_peer(argument)
