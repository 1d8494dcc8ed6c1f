"""Seeded inputs of difficult shapes, each in three sizes. The last is ten times the usual one."""

import numpy as np
import polars as pl

import pools

SIZES = ("small", "usual", "ten times")
SHAPES = {
    # Candidates and rows at each size.
    "100 classes": ((10, 1000), (30, 5000), (30, 50_000)),
    "rare class": ((30, 5000), (60, 50_000), (60, 500_000)),
    "many ties": ((30, 2000), (100, 20_000), (1000, 20_000)),
    "tall binary": ((5, 10_000), (5, 300_000), (5, 3_000_000)),
    "tall values": ((5, 10_000), (8, 300_000), (8, 3_000_000)),
    "embeddings": ((6, 600), (12, 2000), (12, 20_000)),
}
WIDTHS = (64, 256, 256)


def make_input(shape, size):
    candidates, rows = SHAPES[shape][size]
    rng = np.random.default_rng(11)
    if shape == "100 classes":
        return pools.make_paper_pool(candidates, rows, 100, seed=11)
    if shape == "many ties":  # multiples of 0.1
        pool, y = pools.make_paper_pool(candidates, rows, 3, seed=11)
        cumulative_votes = np.rint(pool.cumsum(axis=2) * 10)
        return np.diff(cumulative_votes, axis=2, prepend=np.float32(0)) / np.float32(10), y
    if shape == "rare class":  # 1% positive
        y = (rng.random(rows) < 0.01).astype(int)
        return np.array(
            [1 / (1 + np.exp(6.5 - 4 * y - 2 * error)) for error in pools.generate_errors(rng, candidates, (rows,))],
            "f",
        ), y
    if shape == "embeddings":
        stream, y = pools.generate_embeddings(candidates, rows, WIDTHS[size], seed=11)
        return np.array(list(stream)), y
    return (pools.make_binary_pool if shape == "tall binary" else pools.make_regression_pool)(candidates, rows, seed=11)


def load_input(directory, shape, size):
    files = [directory / f"{shape} {size} {part}.npy" for part in ("pool", "y")]
    if not files[1].exists():
        for file, array in zip(files, make_input(shape, size), strict=True):
            np.save(file, array)
    return tuple(map(np.load, files))


def write_input_files(directory, pool, y, suffix, prefix="pred"):
    """`labels.csv`, and a file in `oof` for each candidate."""
    (directory / "oof").mkdir(parents=True)
    ids = pl.DataFrame({"id": np.arange(len(y))})
    ids.with_columns(label=y).write_csv(directory / "labels.csv")
    for index, y_pred in enumerate(pool):
        columns = (
            {prefix: y_pred}
            if y_pred.ndim == 1
            else {f"{prefix}_{column}": values for column, values in enumerate(y_pred.T)}
        )
        path, table = directory / "oof" / f"m{index:04}.{suffix}", ids.with_columns(**columns)
        np.save(path, y_pred) if suffix == "npy" else getattr(table, f"write_{suffix}")(path)
