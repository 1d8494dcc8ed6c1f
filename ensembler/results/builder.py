"""Builds the `Result` of a finished search: the record, and writers for the run's files."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO

import numpy as np

from ensembler.data.pool import Array, Pool
from ensembler.evaluation import size_curve
from ensembler.evaluation.cross_validation import CrossValidationResult
from ensembler.evaluation.final_score import score_test_rows
from ensembler.evaluation.leakage_suspects import find_suspects
from ensembler.io import writers
from ensembler.io.dataset import Dataset, FileWriter
from ensembler.io.output_directory import CANDIDATES_FILE, HELD_OUT_ROWS_FILE
from ensembler.recipe.schema import Settings
from ensembler.results.candidate_table import prepare_candidate_summaries, write_candidates_csv
from ensembler.results.held_out_rows import HeldOutRows
from ensembler.results.inference_model import InferenceModel
from ensembler.results.record import (
    ConcatRecord,
    CurvePoint,
    EmbeddingsRecord,
    EnsembleNode,
    MemberRecord,
    RunRecord,
    StepRecord,
)
from ensembler.results.report.error_analysis import ErrorAnalysis
from ensembler.results.report.report_data import ReportData
from ensembler.results.result import Result
from ensembler.results.view_names import ParsedViewName, parse_view_names
from ensembler.runtime import device
from ensembler.search.blend_step import find_best_candidate
from ensembler.search.budget import Budget
from ensembler.search.control import SearchControl
from ensembler.search.fitter import EnsembleFitter, FittedEnsemble


@dataclass(frozen=True)
class ResultBuilder:
    dataset: Dataset
    settings: Settings
    fitter: EnsembleFitter
    fit: FittedEnsemble
    cv_result: CrossValidationResult | None
    control: SearchControl
    start_time: float

    def build_result(self) -> Result:
        dataset, layout, cv_result = self.dataset, self.dataset.layout, self.cv_result
        members = list(self.fit.predictor.weights)
        extractor = dataset.extractor(members) if dataset.extractor else None
        image_files = {**dataset.files, **(extractor.get_file_writers() if extractor else {})}
        model = InferenceModel(
            self._build_record(tuple(name for name in image_files if "/" in name)), self.fit.heads, extractor
        )
        files = self._build_file_writers(model) | image_files
        if dataset.test:
            test_inputs = dataset.test(members)
            y_pred = model.predict_inputs(test_inputs)
            files["submission.csv"] = writers.build_submission_table(test_inputs, y_pred, layout).write_csv
            if dataset.test_labels:
                score = score_test_rows(self.settings.metric, dataset.test_labels, y_pred, self.settings.seed)
                model = replace(model, record=model.record.model_copy(update={"test": score}))
        report_data = self._build_report_data(model.record)
        files[CANDIDATES_FILE] = lambda file: write_candidates_csv(report_data.get_candidates(), file)
        held_out_predictions, held_out_rows = None, None
        if cv_result:
            held_out_predictions = writers.to_input_shape(cv_result.predictions.copy(), layout)
            held_out_rows = HeldOutRows(dataset.labels, dataset.ids, cv_result.predictions, self.fitter.problem.metric)
            files[HELD_OUT_ROWS_FILE] = held_out_rows.write_parquet
        return Result(
            model,
            writers.to_input_shape(self._masked_oof, layout),
            held_out_predictions,
            files,
            dataset.inputs,
            report_data,
            held_out_rows,
        )

    def _build_report_data(self, record: RunRecord) -> ReportData:
        cv_result = self.cv_result
        y_pred = cv_result.predictions if cv_result else self._masked_oof
        error_analysis = ErrorAnalysis(
            self.dataset.labels, self.dataset.ids, y_pred, bool(cv_result), self.dataset.render_thumbnail
        )
        get_candidates = prepare_candidate_summaries(record, self.fit, self._oof, cv_result, bool(self.settings.out))
        return ReportData.from_fit(self.fit, error_analysis, self._views, self.settings.umap, get_candidates)

    @cached_property
    def _views(self) -> dict[str, ParsedViewName]:
        return parse_view_names(self.dataset.layout.candidates, from_images=self.dataset.extractor is not None)

    @cached_property
    def _oof(self) -> Array:
        return self.fitter.predict_out_of_fold(self.fit)

    @cached_property
    def _is_predicted(self) -> Array:
        probe = self.fit.problem.probe
        return ~probe.is_training_only if probe else np.ones(len(self._oof), bool)

    @cached_property
    def _masked_oof(self) -> Array:
        """`_oof` with NaN for the rows that no inner fold predicts."""
        return np.where(self._is_predicted, self._oof.T, np.nan).T

    def _build_record(self, files: tuple[str, ...]) -> RunRecord:
        problem, ensemble, predictor = self.fitter.problem, self.fit.ensemble, self.fit.predictor
        score, layout = problem.score(self._oof), self.dataset.layout
        features = {name: columns for name, columns in layout.features.items() if name in predictor.weights}
        backends = [problem.probe.embeddings] if problem.probe else self.fitter.transformed_problem.sweeps.values()
        is_on_host = all(backend.is_on_host for backend in backends) and not self.dataset.extractor
        suspects = tuple(name for name in find_suspects(self.fit.problem) if name not in self.dataset.unsuspected)
        suspect_fields = {"suspects": suspects, "suspect": suspects[0] if suspects else None}
        return RunRecord(
            metric=problem.metric.name,
            higher_is_better=problem.metric.higher_is_better,
            search=self.settings.search.name,
            choice=None if problem.budget.members == 1 else self.fitter.plan.reason,
            delivered=self.cv_result.delivered if self.cv_result else "ensemble",
            search_score=score,
            stop_reason=ensemble.stop_reason,
            interrupted=self.control.is_interrupted,
            screened=self.control.has_screened,
            members=tuple(MemberRecord(name=name, weight=weight) for name, weight in predictor.weights.items()),
            held_out=self.cv_result.summary.model_copy(update=suspect_fields) if self.cv_result else None,
            best_candidate=self._find_best_candidate(),
            suspects=suspects,
            steps=StepRecord.from_ensemble(ensemble, problem.sign, self._views),
            curve=self._build_size_curve(score),
            latencies={} if self.settings.budget.costs else dict(self.dataset.costs),
            tree=EnsembleNode.from_ensemble(ensemble, problem.sign, self._views),
            embeddings=self._build_embeddings_record(),
            trained=self.dataset.extractor is not None and not self.fit.heads,
            files=files,
            candidates=len(problem.pool),
            rows=len(problem.labels),
            device="cpu" if is_on_host else device.get_current_device().platform,
            device_name="cpu" if is_on_host else device.get_current_device().device_kind,
            seconds=time.perf_counter() - self.start_time,
            notes=self.dataset.notes,
            layout=layout.model_copy(update={"features": features}),
            space=predictor.space,
            finish=predictor.finish,
            knots=predictor.knots,
        )

    def _find_best_candidate(self) -> str:
        problem = self.fit.problem  # A copy would lose the cached candidate scores.
        is_unrestricted = problem.budget.get_allowed_mask(problem.pool.names, ()).all()
        return find_best_candidate(problem if is_unrestricted else replace(problem, budget=Budget()))

    def _build_size_curve(self, score: float) -> tuple[CurvePoint, ...]:
        fitter, fit, cv_result = self.fitter, self.fit, self.cv_result
        get_cost, weights = fitter.problem.budget.compute_cost, fit.predictor.weights

        def score_single() -> CurvePoint:
            single = fitter.fit_best_single(fit.problem)
            single_score = fitter.problem.score(fitter.predict_out_of_fold(single))
            held_out = cv_result.summary.best_single if cv_result else None
            cost = get_cost(single.predictor.weights)
            return CurvePoint(members=1, cost=cost, score=single_score, held_out=held_out, model="best_single")

        def score_size(size: int) -> CurvePoint:
            in_sample_score = size_curve.compute_in_sample_score(fitter, fit, size)
            held_out = size_curve.compute_held_out_score(fitter, cv_result, size) if cv_result else None
            cost = get_cost(fit.ensemble.truncate_weights(size))
            return CurvePoint(members=size, cost=cost, score=in_sample_score, held_out=held_out)

        sizes = [1, *size_curve.list_truncated_sizes(fit)] if len(weights) > 1 else []
        points = fitter.map_searches(lambda size: score_size(size) if size > 1 else score_single(), sizes)
        held_out = cv_result.summary.ensemble if cv_result else None
        points.append(
            CurvePoint(members=len(weights), cost=get_cost(weights), score=score, held_out=held_out, model="delivered")
        )
        if unpruned := fit.unpruned:
            members, score = unpruned.predictor.weights, fitter.problem.score(fitter.predict_out_of_fold(unpruned))
            held_out, cost = cv_result.summary.unpruned if cv_result else None, get_cost(members)
            points.append(CurvePoint(members=len(members), cost=cost, score=score, held_out=held_out, model="unpruned"))
        return tuple(points)

    def _build_embeddings_record(self) -> EmbeddingsRecord | None:
        if not (heads := self.fit.heads):
            return None
        pool = self.dataset.pool
        return EmbeddingsRecord(
            head=heads.head.model_dump(mode="json"),
            concats=tuple(ConcatRecord(members=term.members, weight=term.weight) for term in heads.terms),
            widths={name: pool.values[pool.names.index(name)].shape[1] for name in self.fit.predictor.weights},
            from_images=self.dataset.extractor is not None and not self.dataset.layout.input_columns,
        )

    def _build_file_writers(self, model: InferenceModel) -> dict[str, FileWriter]:
        """The writers build their tables lazily, and hold no reference to the pool."""
        metadata = replace(self.dataset, pool=Pool((), ()), test=None, files={})
        dump_recipe, oof, is_predicted = self.settings.to_yaml, self._oof, self._is_predicted
        files: dict[str, FileWriter] = {
            "recipe.yaml": lambda file: file.write(dump_recipe().encode()),
            "oof.csv": lambda file: writers.build_oof_table(metadata, oof).filter(is_predicted).write_csv(file),
        }
        if self.cv_result:
            row_folds, predictions = self.cv_result.folds.row_folds, self.cv_result.predictions

            def write_held_out(file: IO[bytes]) -> None:
                table = writers.build_oof_table(metadata, predictions).with_columns(held_out_fold=row_folds + 1)
                table.filter(row_folds >= 0).write_csv(file)

            files["held_out.csv"] = write_held_out
        return files | model.get_file_writers()
