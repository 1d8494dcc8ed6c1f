"""Writes the data of `fit.py`, from clones of three public repositories: `python benchmarks/fit_data.py -h`.

- cats_and_dogs: photographs of Kaggle's Dogs vs. Cats (Microsoft Research and Petfinder), from Huy-Ngo/dogs-vs-cats.
- sign_digits: ardamavi/Sign-Language-Digits-Dataset (Arda Mavi and Ayranci Anadolu High School; Apache 2.0).
- banking77: PolyAI-LDN/task-specific-datasets (Casanueva et al., 2020; CC BY 4.0).

Each split of an image set has 500 images, evenly from each class. Add the beans as `beans/train` and `beans/test`.
"""

import argparse
import subprocess
from pathlib import Path

IMAGES_PER_SPLIT = 500


def run_git(repository, *arguments):
    return subprocess.check_output(["git", "-C", repository, *arguments])


def copy_images(repository, source_directories, output_directory):
    """Train on the first images of each class and test on the last, so that consecutive photographs stay together."""
    image_count = IMAGES_PER_SPLIT // len(source_directories)
    for source in source_directories:
        paths = run_git(repository, "ls-tree", "--name-only", "HEAD", f"{source}/").decode().splitlines()
        for split, selected_paths in (("train", paths[:image_count]), ("test", paths[-image_count:])):
            class_directory = output_directory / split / Path(source).name
            class_directory.mkdir(parents=True, exist_ok=True)
            for path in selected_paths:
                (class_directory / Path(path).name).write_bytes(run_git(repository, "show", f"HEAD:{path}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    for name in ("cats_and_dogs", "sign_digits", "banking77"):
        parser.add_argument(name, help="the git repository")
    arguments = parser.parse_args()
    copy_images(arguments.cats_and_dogs, ["train_set/cats", "train_set/dogs"], arguments.out / "cats_and_dogs")
    copy_images(arguments.sign_digits, [f"Dataset/{digit}" for digit in range(10)], arguments.out / "sign_digits")
    (arguments.out / "banking77").mkdir(exist_ok=True)
    for name in ("train.csv", "test.csv"):
        content = run_git(arguments.banking77, "show", f"HEAD:banking_data/{name}")
        (arguments.out / "banking77" / name).write_bytes(content)


if __name__ == "__main__":
    main()
