"""What a run returns."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from pydantic import ValidationError

from ensembler.data.pool import Array
from ensembler.errors import Cancelled, InputError
from ensembler.evaluation.final_score import ScoreOnTestSet
from ensembler.evaluation.held_out import HeldOutSummary
from ensembler.io import writers
from ensembler.io.dataset import FileWriter, copy_file
from ensembler.io.manifest import split_digests, verify_file
from ensembler.io.output_directory import (
    HEADS_FILE,
    HELD_OUT_ROWS_FILE,
    REPORT_FILE,
    RUN_FILES,
    check_output_directory,
    select_partial_run_directory,
    write_directory,
)
from ensembler.registry import Registry
from ensembler.results import conformal, text_summary
from ensembler.results.consistency import find_head_output_error, find_inconsistency
from ensembler.results.held_out_rows import HeldOutRows, read_file_content, read_held_out_rows
from ensembler.results.inference_model import InferenceModel, load_inference_model
from ensembler.results.pickle_migration import load_pickle
from ensembler.results.record import RECORD_FORMAT_VERSION, CurvePoint, RunRecord, StepRecord
from ensembler.results.serialization import RECORD, check_loadable, deserialize_model, serialize_model, serialize_record
from ensembler.runtime.progress import log

if TYPE_CHECKING:
    from ensembler.results.candidate_table import CandidateSummary
    from ensembler.results.report.report_data import ReportData


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """A fitted ensemble and its scores, as `blend`, `concat`, `run` and `load` return it.

    Arrays of predictions have the shape of one candidate's: `(rows,)` for regression or one column of binary
    probabilities, and otherwise `(rows, len(classes))`. `print(result)` shows the scores and the verdict.

    Examples:
        >>> result = ensembler.blend({"lgbm": oof_a, "mlp": oof_b}, y, metric="roc_auc")
        >>> result.weights, result.held_out.ensemble, result.held_out.verdict
        >>> y_pred = result.predict({"lgbm": test_a, "mlp": test_b})
    """

    model: InferenceModel
    oof: Array | None = None
    """The ensemble's in-sample predictions for the training rows. None after `load`: see `oof.csv`."""
    held_out_predictions: Array | None = None
    """Each row's prediction from its outer fold, or NaN. None with `holdout=0`, or after `load`: see `held_out.csv`."""
    files: Mapping[str, FileWriter] = field(default_factory=dict)
    inputs: tuple[Path, ...] = ()
    report_data: ReportData | None = None
    """The report's inputs. A loaded result has the rendered report in `files` instead."""
    held_out_rows: HeldOutRows | None = None
    """The inputs of `compare` and of conformal predictions. A loaded result has them in `files` instead."""

    @property
    def record(self) -> RunRecord:
        """Everything in `result.json`."""
        return self.model.record

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each member, by name. The weights sum to 1."""
        return self.record.weights

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes or targets, in the order of `predict`'s columns. A single column is the last class's."""
        layout = self.record.layout
        return layout.order if layout.two_columns else layout.classes

    @property
    def search_score(self) -> float:
        """The in-sample score. It is optimistic, because the search used the same rows: prefer `held_out.ensemble`."""
        return self.record.search_score

    @property
    def held_out(self) -> HeldOutSummary | None:
        """The results of nested cross-validation, or None if it was skipped or interrupted.

        `ensemble`, `best_single` and `mean_of_all` are held-out scores. `gain` is the improvement over `best_single`,
        and `gain_interval` its 95% confidence interval. `verdict` is "gain", "worse", or "no clear gain", which means
        that the ensemble was not shown to be better.
        """
        return self.record.held_out

    @property
    def test(self) -> ScoreOnTestSet | None:
        """The `score`, `standard_error` and count of `rows` of the test set, or None unless it has labels."""
        return self.record.test

    @property
    def metric(self) -> str:
        """The name of the metric that the search optimized."""
        return self.record.metric

    @property
    def steps(self) -> tuple[StepRecord, ...]:
        """Each greedy step's candidate, weight, in-sample score and gain. Empty for an average of searches."""
        return self.record.steps

    @property
    def curve(self) -> tuple[CurvePoint, ...]:
        """The in-sample and held-out scores by the number of members and their total cost."""
        return self.record.curve

    @property
    def stop_reason(self) -> str:
        """Why the search ended."""
        return self.record.stop_reason

    @property
    def candidates(self) -> tuple[CandidateSummary, ...] | None:
        """Every candidate, best first: `pandas.DataFrame(result.candidates)`. None after `load`: see `candidates.csv`.

        Each has its `name`, its own `score`, its `correlation` with the ensemble, its `weight`, the `fold_count` of
        outer folds that selected it, and the held-out `gain_if_added` or, for a member, `gain_if_removed`.
        """
        return self.report_data.get_candidates() if self.report_data else None

    def predict(self, candidates: Any) -> Array:
        """Predict new rows, with any temperature scaling or threshold tuning applied.

        Args:
            candidates: The new rows' predictions or embeddings: a mapping from name to array or data frame, a
                sequence in the order of the pool or of `weights`, or paths. Each has the columns that it had in
                training, and only the members are needed. For a run on images, one or a list of: paths of images or
                directories, PIL images, arrays `(height, width, 3)` or `(rows, height, width, 3)`, and bytes of files.

        Returns:
            Probabilities, or values for regression, of shape `(rows,)` or `(rows, len(classes))`.

        Examples:
            >>> result.predict({"lgbm": test_a, "mlp": test_b})
            >>> result.predict("runs/*/submission.csv")
        """
        return writers.to_input_shape(self._predict_raw(candidates), self.record.layout)

    def predict_labels(self, candidates: Any) -> Array:
        """Predict the class labels of new rows.

        Args:
            candidates: As for `predict`.

        Returns:
            Labels of shape `(rows,)`, or multilabel indicators of shape `(rows, len(classes))`. For regression, the
            predicted values, rounded if the labels are ordinal.

        Examples:
            >>> result.predict_labels({"lgbm": test_a, "mlp": test_b})
        """
        return writers.decode_predictions(self._predict_raw(candidates), self.record.layout)

    def predict_intervals(self, candidates: Any, coverage: float = conformal.DEFAULT_COVERAGE) -> tuple[Array, Array]:
        """Predict conformal intervals for new rows of a regression task, from the held-out residuals.

        Args:
            candidates: As for `predict`.
            coverage: The expected fraction of intervals that contain the label, if new rows resemble the held-out ones.

        Returns:
            The lower and the upper bounds, each in the shape of `predict`.

        Examples:
            >>> lower, upper = result.predict_intervals({"lgbm": test_a, "mlp": test_b}, coverage=0.9)
        """
        if self.record.layout.is_classification:
            raise InputError(
                f"predict_intervals needs a regression task; got {self.record.layout.task}. Use predict_sets."
            )
        return conformal.compute_intervals(self.get_held_out_rows(), self._predict_raw(candidates), coverage)

    def predict_sets(self, candidates: Any, coverage: float = conformal.DEFAULT_COVERAGE) -> Array:
        """Predict conformal sets of classes for new rows, from the held-out probabilities.

        Args:
            candidates: As for `predict`.
            coverage: The expected fraction of sets that contain the true class, or all of a row's true labels.

        Returns:
            A boolean array `(rows, len(classes))` that marks each row's set. If the model's accuracy is above
            `coverage`, the sets of its least certain rows are empty.

        Examples:
            >>> is_in_set = result.predict_sets({"lgbm": test_a, "mlp": test_b}, coverage=0.9)
        """
        layout = self.record.layout
        if not layout.is_classification:
            raise InputError(f"predict_sets needs a classification task; got {layout.task}. Use predict_intervals.")
        is_in_set = conformal.compute_sets(self.get_held_out_rows(), self._predict_raw(candidates), coverage)
        return is_in_set[:, [layout.classes.index(name) for name in self.classes]]

    def compute_embeddings(self, inputs: Any) -> dict[str, Array]:
        """Compute the members' embeddings of new rows. A model exported from text or tabular columns takes these.

        Args:
            inputs: Images, strings or a table, as for `predict`.

        Returns:
            For each member, in the order of `weights`, float32 `(rows, features)`.

        Examples:
            >>> embeddings = result.compute_embeddings(["My card has not arrived"])
        """
        if not (self.model.heads and self.model.extractor):
            raise InputError("compute_embeddings needs a run that fitted a head on frozen backbones or on a table.")
        values = dict(zip(self.record.predictor.weights, self.model.read_inputs(inputs).values, strict=True))
        return {name: values[name] for name in self.weights}

    def get_held_out_rows(self, origin: str = "The run") -> HeldOutRows:
        """Return the labels and held-out predictions, or raise an `InputError` that calls the run `origin`."""
        return self.held_out_rows or read_held_out_rows(self.record, self.files, origin)

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> Path:
        """Write `result.json`, `report.html`, the predictions and any model files to a directory, atomically.

        Args:
            folder: The output directory, which must be new or empty unless `overwrite` is set.
            overwrite: Whether to replace an earlier run. Edited files and other files are never replaced.

        Returns:
            The directory written. An interrupted result replaces nothing: it goes to `NAME.interrupted` instead.

        Examples:
            >>> result.save("runs/first", overwrite=True)
        """
        directory, content = Path(folder), serialize_record(self.record)
        check_loadable(self.model)
        if self.record.interrupted and overwrite:
            directory = select_partial_run_directory(directory)
        extractor_files = self.model.extractor.get_file_writers() if self.model.extractor else {}
        files = {REPORT_FILE: self._write_report, **self.model.get_file_writers(), **extractor_files, **self.files}
        check = partial(check_output_directory, overwrite=overwrite and not self.record.interrupted, inputs=self.inputs)
        write_directory(directory, {**files, RECORD: partial(_write_bytes, content)}, check)
        if directory != Path(folder):
            log.warning("The run was interrupted, so it is saved as %s, and %s is unchanged.", directory, folder)
        return directory

    def _write_report(self, file: IO[bytes]) -> None:
        from ensembler.results.report.page import render_report

        try:
            content = render_report(self.record, self.report_data)
        except Cancelled:
            raise
        except Exception:  # The report calls plugin code, whose failure must not lose a finished run.
            log.warning("The report's analyses failed, so it shows only the contents of result.json.", exc_info=True)
            content = render_report(self.record, None)
        file.write(content)

    def export(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the ensemble as one ONNX or Keras model, which runs without Ensembler and holds the class names.

        A model of images takes float32 `(rows, height, width, 3)` with values from 0 to 255. Any other takes one
        float32 array for each member, in the order of `weights`: its predictions in the shape of `predict`, or its
        embeddings `(rows, features)`. The output is that of `predict`. The file is kept only if it agrees with
        `predict` on test inputs.

        Args:
            path: The file to write. Its name ends in `.onnx`, which needs the `onnx` extra, or in `.keras`, which
                holds neither a blend of predictions nor a backbone outside Keras.
            overwrite: Whether to replace an existing file.

        Examples:
            >>> result.export("model.onnx")
            >>> y_pred = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images})[0]
        """
        from ensembler.results.export.writer import export_model

        export_model(self.model, self.classes, Path(path), overwrite, self.inputs)

    def _predict_raw(self, candidates: Any) -> Array:
        return self.model.predict_inputs(self.model.read_inputs(candidates))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the files that predict and the two arrays. It names no internal class, so those may move."""
        files, objects = serialize_model(self.model, self.files)
        if HELD_OUT_ROWS_FILE in self.files:
            files[HELD_OUT_ROWS_FILE] = read_file_content(self.files[HELD_OUT_ROWS_FILE])
        return deserialize_result, (files, self.oof, self.held_out_predictions, objects)

    def __repr__(self) -> str:
        return text_summary.format_summary(self.record)

    def _repr_html_(self) -> str:
        from ensembler.results.report.page import render_notebook_summary

        return render_notebook_summary(self.record)


def deserialize_result(files: dict[str, bytes], oof: Any, held_out: Any, objects: dict[str, Any]) -> Result:
    """Rebuild a pickled `Result` from the files of the saved format, its arrays, and any objects of the user's.

    Pickles call this function as `ensembler.deserialize_result`, so that name and its parameters must not change.
    """
    model_files = {name: content for name, content in files.items() if name != HELD_OUT_ROWS_FILE}
    model, file_writers = deserialize_model(model_files, objects)
    if HELD_OUT_ROWS_FILE in files:
        file_writers[HELD_OUT_ROWS_FILE] = partial(_write_bytes, files[HELD_OUT_ROWS_FILE])
    return Result(model, oof, held_out, file_writers)


deserialize_result.__module__ = "ensembler"


def load(folder: str | PathLike[str], *, trust: bool = False, registry: Registry | None = None) -> Result:
    """Load a result that a run or `Result.save` wrote, in this version or an earlier one.

    Args:
        folder: The run's directory. With `trust`, it may also be a file with a pickled result or estimator.
        trust: Whether to allow pickles, such as a scikit-learn head. Loading one can execute arbitrary code.
        registry: The components, if the run used one that is not installed. By default, `Registry.installed()`.

    Returns:
        The result, or the estimator if the pickle holds one. A directory's `oof` and `held_out_predictions` are
        not loaded: they stay in `oof.csv` and `held_out.csv`.

    Examples:
        >>> y_pred = ensembler.load("runs/first").predict({"lgbm": test_a, "mlp": test_b})
    """
    if Path(folder).is_file():
        return load_pickle(Path(folder), trust)
    record, digests, files = read_run_directory(Path(folder))
    return Result(_restore_verified(record, digests, Path(folder), trust, registry), files=files)


def read_run_directory(directory: Path) -> tuple[RunRecord, Mapping[str, str] | None, dict[str, FileWriter]]:
    """Return a run's record, the digests of its files and their writers, without restoring its model."""
    path = directory / RECORD
    try:
        saved = json.loads(content := path.read_bytes())
        if isinstance(saved, dict) and saved.get("format", RECORD_FORMAT_VERSION) not in range(
            1, RECORD_FORMAT_VERSION + 1
        ):
            raise InputError(
                f"{path} has format {saved['format']}, and this version reads 1 to {RECORD_FORMAT_VERSION}. Upgrade it."
            )
        fields, digests = split_digests(path, saved)
        record = RunRecord.model_validate(fields)
        if digests and (directory / HELD_OUT_ROWS_FILE).exists():
            verify_file(directory / HELD_OUT_ROWS_FILE, digests.get(HELD_OUT_ROWS_FILE))
        existing_files = [name for name in (*RUN_FILES[1:], *record.files) if (path.parent / name).exists()]
        large_files = [name for name in existing_files if name in record.files or name.endswith(".safetensors")]
        files: dict[str, FileWriter] = {
            name: partial(_copy_run_file, path.absolute(), content, name)
            if name in large_files
            else partial(_write_bytes, (path.parent / name).read_bytes())
            for name in existing_files
        }
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Expected the directory of a run.") from error
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError) as error:
        raise InputError(f"{path} is damaged, or is not the result of a run.") from error
    return record, digests, files


def _restore_verified(
    record: RunRecord, digests: Mapping[str, str] | None, directory: Path, trust: bool, registry: Registry | None
) -> InferenceModel:
    """Verify only the files that predict. `extractor.json` has the digests of the weights, for `load_extractor`."""
    if digests is not None:
        if record.embeddings:
            verify_file(directory / HEADS_FILE, digests.get(HEADS_FILE))
        if record.has_extractor:
            verify_file(directory / "extractor.json", digests.get("extractor.json"))
    model = load_inference_model(record, directory, trust, registry)
    if cause := find_inconsistency(model) or (digests is None and find_head_output_error(model)):
        raise InputError(
            f"{directory} is damaged or was edited: {cause}. Restore the original files, or repeat the run."
        )
    return model


def _copy_run_file(record_path: Path, content: bytes, name: str, file: IO[bytes]) -> None:
    """Network weights and candidates' predictions are read from disk only when they are saved again."""
    if not (record_path.exists() and record_path.read_bytes() == content):
        raise InputError(f"{record_path.parent} was moved or replaced after it was loaded, so {name} cannot be copied.")
    copy_file(record_path.parent / name, file)


def _write_bytes(content: bytes, file: IO[bytes]) -> None:
    file.write(content)
