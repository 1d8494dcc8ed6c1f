"""The beans_blend recipe as a plain Keras script. It runs on KERAS_BACKEND, and needs no Ensembler.

python training_peer.py MODEL_DIR BEANS FOLDS.npy LAYERS EPOCHS MAX_FOLDS

MODEL_DIR has the backbone as HEIGHTxWIDTH.keras for each size. It prints its times and accuracies as JSON.
"""

import json
import sys
import time
from pathlib import Path

import keras
import numpy as np
from PIL import Image

SIZE, BATCH_SIZE = (160, 160), 32


def augment_image(image, rng):
    area = rng.uniform(0.7, 1)
    width_fraction = np.clip((area * (4 / 3) ** rng.uniform(-1, 1)) ** 0.5, area, 1)
    width, height = width_fraction * image.width, area / width_fraction * image.height
    left, top = rng.uniform(0, 0.999) * (image.width - width), rng.uniform(0, 0.999) * (image.height - height)
    pixels = np.asarray(image.resize(SIZE[::-1], Image.Resampling.BILINEAR, (left, top, left + width, top + height)))
    return pixels[:, ::-1] if rng.random() < 0.5 else pixels


def generate_batches(images, y, rng):
    while True:
        for rows in np.resize(rng.permutation(len(y)), (-(-len(y) // BATCH_SIZE), BATCH_SIZE)):
            yield np.array([augment_image(images[row], rng) for row in rows], np.float32), y[rows]


def build_classifier(file):
    backbone = keras.saving.load_model(file)
    head = [keras.layers.BatchNormalization(momentum=0.9), keras.layers.Dense(3, "softmax", kernel_initializer="zeros")]
    return keras.Sequential([keras.Input(backbone.input_shape[1:]), backbone, *head])


def train_model(file, images, y, layers, epochs):
    model = build_classifier(file)
    trainable_layers = [layer for layer in model.layers[0].layers[-2].layers if layer.trainable_weights]
    for layer in trainable_layers[: 0 if layers == "all" else -int(layers)]:
        layer.trainable = False
    steps = -(-len(y) // BATCH_SIZE)
    warmup_steps = round(0.1 * steps * epochs)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps * epochs - warmup_steps, warmup_target=3e-3, warmup_steps=warmup_steps
    )
    model.compile(keras.optimizers.AdamW(schedule, 0.01), "sparse_categorical_crossentropy")
    model.fit(
        generate_batches(images, y, np.random.default_rng(0)),
        steps_per_epoch=steps,
        epochs=epochs,
        shuffle=False,
        verbose=0,
    )
    return model


def run_greedy_blend(oof, y):
    """The paper's loop."""
    weights = {max(oof, key=lambda name: (oof[name].argmax(1) == y).mean()): 1.0}
    while True:
        y_pred = sum(weight * oof[name] for name, weight in weights.items())
        trial_scores = (
            (((1 - step_weight) * y_pred + step_weight * oof[name]).argmax(1) == y).mean()
            for step_weight in np.arange(101) / 100
            for name in sorted(oof)
        )
        scores = np.reshape(list(trial_scores), (101, -1))
        if scores.max() <= scores[0, 0] + 1e-4:
            return weights, scores[0, 0]
        step_weight, index = np.argwhere(scores == scores.max())[0]
        weights = {name: weight * (1 - step_weight / 100) for name, weight in weights.items()}
        weights[sorted(oof)[index]] = weights.get(sorted(oof)[index], 0) + step_weight / 100


def main(models, beans, folds, layers, epochs, max_folds):
    files = [sorted(Path(beans, split).rglob("*.jpg")) for split in ("train", "test")]
    y, y_test = (np.unique([file.parent.name for file in split], return_inverse=True)[1] for split in files)
    images, test_images = ([Image.open(file).convert("RGB") for file in split] for split in files)
    folds, models_by_size = np.load(folds), {file.stem: build_classifier(file) for file in Path(models).glob("*.keras")}
    oof, test, seconds = {}, {}, []
    for fold in range(int(max_folds)):
        start_time, validation_rows, train_rows = (
            time.perf_counter(),
            np.flatnonzero(folds == fold),
            np.flatnonzero(folds != fold),
        )
        file = Path(models, "{}x{}.keras".format(*SIZE))
        model = train_model(file, [images[row] for row in train_rows], y[train_rows], layers, int(epochs))
        train_seconds = time.perf_counter() - start_time
        for size, resized in models_by_size.items():
            for target, source in zip(resized.weights, model.weights, strict=True):
                target.assign(source)
            inputs = [*(images[row] for row in validation_rows), *test_images]
            x = np.array(
                [image.resize(resized.input_shape[2:0:-1], Image.Resampling.BILINEAR) for image in inputs], "f"
            )
            for name, view in ((size, x), (f"{size}_flip", x[:, :, ::-1])):
                y_pred = resized.predict(view, BATCH_SIZE, verbose=0)
                oof.setdefault(name, np.zeros((len(y), 3)))[validation_rows] = y_pred[: len(validation_rows)]
                test[name] = test.get(name, 0) + y_pred[len(validation_rows) :]
        seconds.append((train_seconds, time.perf_counter() - start_time - train_seconds))
    is_predicted = folds < int(max_folds)
    weights, score = run_greedy_blend({name: y_pred[is_predicted] for name, y_pred in oof.items()}, y[is_predicted])
    y_pred = sum(weight * test[name] for name, weight in weights.items())
    print(json.dumps({"folds": seconds, "oof": score, "test": (y_pred.argmax(1) == y_test).mean()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
