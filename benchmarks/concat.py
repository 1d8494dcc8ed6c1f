"""Concat speed against its baselines, on 60 generated candidates of 8,000 x 1,280. Usage: concat.py DIR [SECTION ...]

A peer's cost depends only on the concatenated width, so it is timed on two candidates at each search step, and
scaled to that step's candidate count. Keras runs on KERAS_BACKEND, or else on JAX.
"""

import argparse
from pathlib import Path

import numpy as np

import peers
import pools
from processes import get_peak_rss, preload_function, run_in_new_process, time_call

CANDIDATE_COUNT, SAMPLE_SIZE = 60, 2


def ensure_input_files(directory):
    if not (labels := directory / "embeddings_y.npy").exists():
        (directory / "embeddings").mkdir(parents=True, exist_ok=True)
        stream, y = pools.generate_embeddings(CANDIDATE_COUNT)
        for index, x in enumerate(stream):
            np.save(directory / "embeddings" / f"e{index:02}.npy", x)
        np.save(labels, y)
    return sorted((directory / "embeddings").iterdir()), labels


def time_peer(head, directory, members):
    """Seconds for each step, the last of which finds no gain, and the accuracy of the members."""
    (paths, labels), probe = ensure_input_files(directory), peers.make_reference_head(head)
    y, pool = np.load(labels), {path.stem: np.load(path, "r") for path in paths}

    def score(names):
        x = np.hstack([pool[name] for name in names])
        return np.mean([probe(x[fold::2], y[fold::2], x[1 - fold :: 2]) == y[1 - fold :: 2] for fold in (0, 1)])

    steps = []
    for count in range(len(members) + 1):
        remaining = [name for name in pool if name not in members[:count]]
        steps.append(
            len(remaining) * min(time_call(score, [*members[:count], name])[0] for name in remaining[:SAMPLE_SIZE])
        )
    return steps, score(members)


def time_ensembler(directory, count=CANDIDATE_COUNT, **options):
    paths, labels = ensure_input_files(directory)
    seconds, result = time_call(
        preload_function("concat"), paths[:count], labels, metric="accuracy", **{"holdout": 0, **options}
    )
    return seconds, result.record, get_peak_rss()


def benchmark_speed(directory):
    ensure_input_files(directory)
    seconds, record, _ = run_in_new_process(time_ensembler, directory, search="greedy_concat")
    steps, members = np.array([step.seconds for step in record.steps[1:]]), [step.name for step in record.steps]
    print(f"On the {record.device}: {seconds:.1f} s, {len(members)} members, accuracy {record.search_score:.4f}")
    print(f"  steps after the first: {', '.join(f'{value:.2f}' for value in steps)} s", flush=True)
    for peer in ("paper", "linear") if record.device == "cpu" else ("paper",):
        times, score = run_in_new_process(time_peer, peer, directory, members)
        ratios = times[1:-1] / steps
        print(f"The plain form of {peer}: {sum(times):.0f} s, {sum(times) / seconds:.0f}x; accuracy {score:.4f}")
        print(f"  steps after the first: {', '.join(f'{value:.0f}x' for value in ratios)}", flush=True)


def benchmark_default_run(directory):
    seconds, record, peak = run_in_new_process(time_ensembler, directory, holdout=5)
    held_out = record.held_out
    print(f"auto with its check: {seconds:.0f} s, {len(record.members)} members, peak {peak / 1e9:.2f} GB; ", end="")
    print(
        f"held out {held_out.ensemble:.4f}, best single {held_out.best_single:.4f}, "
        f"all joined {held_out.mean_of_all:.4f}"
    )


def benchmark_memory(directory):
    for count in (6, CANDIDATE_COUNT):
        peak = run_in_new_process(time_ensembler, directory, count, max_members=3)[2]
        print(f"{count} candidates, at most 3 members: peak {peak / 1e9:.2f} GB", flush=True)


def time_many_classes(class_count=1000, row_count=2000):
    rng = np.random.default_rng(0)
    y = rng.permutation(row_count) % class_count
    pool = 0.3 * rng.normal(size=(2, class_count, 32))[:, y] + rng.normal(size=(2, row_count, 32))
    seconds, _ = time_call(preload_function("concat"), pool.astype(np.float32), y, metric="accuracy")
    return seconds, get_peak_rss()


def benchmark_many_classes(_):
    seconds, peak = run_in_new_process(time_many_classes)
    print(f"1,000 classes, 2,000 rows of 64 features, with the check: {seconds:.0f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    sections = {
        "classes": benchmark_many_classes,
        "speed": benchmark_speed,
        "memory": benchmark_memory,
        "default": benchmark_default_run,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    arguments = parser.parse_args()
    for section in arguments.sections:
        sections[section](arguments.directory)
