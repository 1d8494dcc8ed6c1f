"""The recipe schema, as pydantic models and as JSON Schema."""

from typing import Any, Self

import yaml
from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import ModelSchema

from ensembler.data.field_descriptions import get_field_descriptions
from ensembler.data.options import LabelOptions, Location, Options, SubmissionOptions, ValueOptions
from ensembler.io.source import Source
from ensembler.probing.probe import Head
from ensembler.registry import Registry
from ensembler.runtime.device import DeviceName
from ensembler.scoring.metric import Metric
from ensembler.scoring.transforms import BlendSpace
from ensembler.search.budget import Budget
from ensembler.search.strategy import Strategy


class Settings(Options):
    """The recipe keys that do not depend on the source of the candidates."""

    labels: LabelOptions = LabelOptions()
    metric: Metric
    search: Strategy = Field("auto", validate_default=True)
    head: Head | None = None
    """For embeddings: the model fitted on them. Default: `linear`."""
    space: BlendSpace = "plain"
    """The space in which predictions are averaged: unchanged, as logits, or as ranks."""
    calibrate: bool | None = None
    """Whether to apply temperature scaling to the final blend. By default the strategy decides."""
    thresholds: bool | None = None
    """Whether to tune decision thresholds on the final blend. By default the strategy decides."""
    budget: Budget = Budget()
    holdout: int = Field(5, ge=0, le=100)
    """The number of outer folds in the nested cross-validation, or 0 to skip it."""
    seed: int = Field(0, ge=0)
    umap: bool = True
    """Whether the report projects embeddings with UMAP, which is slow and needs its extra. Otherwise PCA is used."""
    device: DeviceName = "auto"
    """`cpu`, `gpu` or an indexed device such as `gpu:1`. By default, a GPU if JAX finds one."""
    cluster: str | None = Field(None, min_length=1)
    """The address of a trusted Dask scheduler, whose workers then embed, train and probe."""
    out: Location | None = None
    """The output directory."""

    @field_validator("holdout")
    @classmethod
    def _validate_holdout(cls, fold_count: int) -> int:
        if fold_count == 1:
            raise ValueError("expected 2 or more folds, or 0 to skip the nested cross-validation")
        return fold_count

    @model_validator(mode="after")
    def _resolve_head(self, info: ValidationInfo) -> Self:
        heads = [
            *filter(None, [self.head]),
            *(component for component in self.search.iter_components() if isinstance(component, Head)),
        ]
        if not self.embedded:
            if concat_strategy := next(
                (
                    component
                    for component in self.search.iter_components()
                    if getattr(component, "needs_embeddings", False)
                ),
                None,
            ):
                raise ValueError(
                    f"{concat_strategy.name} joins embeddings, but the candidates are predictions. Use greedy_blend."
                )
            if heads:
                raise ValueError("`head` applies to embeddings, but the candidates are predictions")
            return self
        if other_head := next((head for head in heads if head != heads[0]), None):
            raise ValueError(f"a run has one head, but two are specified: {heads[0]!r} and {other_head!r}")
        if self.space != "plain":
            raise ValueError(f"space: {self.space} applies to predictions, but the candidates are embeddings")
        head = heads[0] if heads else Head.model_validate("linear", context=info.context)
        return self.model_copy(update={"head": head})

    @property
    def embedded(self) -> bool:
        """Whether the candidates are embeddings."""
        return False

    def to_yaml(self) -> str:
        """The resolved recipe: with defaults and absolute paths, and without `out`, `device` and `cluster`."""
        values = self.model_dump(mode="json", exclude={"out", "device", "cluster"})
        values["candidates"] = {"use": "objects given in Python", **values["candidates"]}
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


class Recipe(Settings):
    """A complete job: its inputs, search, evaluation and output."""

    candidates: Source
    submission: SubmissionOptions = SubmissionOptions()

    @property
    def embedded(self) -> bool:
        return self.candidates.embedded

    @model_validator(mode="after")
    def _apply_seed(self) -> Self:
        return self.model_copy(update={"candidates": self.candidates.with_seed(self.seed)})


class InMemoryBlendSettings(Settings):
    """A blend whose candidates or labels are Python objects."""

    candidates: ValueOptions = ValueOptions()
    submission: SubmissionOptions = SubmissionOptions()


class _EmbeddingInputOptions(Options):
    pred: str | tuple[str, ...] | None = None
    exclude: str | tuple[str, ...] | None = None
    test: Location | tuple[Location, ...] | None = None


class InMemoryConcatSettings(Settings):
    """A concat whose candidates or labels are Python objects."""

    candidates: _EmbeddingInputOptions = _EmbeddingInputOptions()
    submission: SubmissionOptions = SubmissionOptions()

    @property
    def embedded(self) -> bool:
        return True


class _DescribedJsonSchema(GenerateJsonSchema):
    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        json_schema, descriptions = super().model_schema(schema), get_field_descriptions(schema["cls"])
        for name, field_schema in json_schema.get("properties", {}).items():
            if name in descriptions:
                field_schema["description"] = descriptions[name]
        return json_schema


def build_json_schema(registry: Registry) -> dict[str, Any]:
    """The JSON Schema of a recipe, in which each component key accepts the components in `registry`."""
    models: list[type[Options]] = [Recipe, *registry.plugins]
    references, schema = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_DescribedJsonSchema
    )
    definitions = schema["$defs"]

    def get_definition_name(model: type[Options]) -> str:
        return references[model, "validation"]["$ref"].rpartition("/")[2]

    for kind, components in registry.components.items():
        alternatives: list[dict[str, Any]] = []
        for name, component in components.items():
            definition = definitions[get_definition_name(component)]
            alternatives += [] if definition.get("required") else [{"const": name}]
            definition["properties"] = {"use": {"const": name}, **definition["properties"]}
            definition["required"] = ["use", *definition.get("required", [])]
            alternatives.append(references[component, "validation"])
        definitions[kind.__name__] = {"anyOf": alternatives} if alternatives else False
    root = definitions.pop(get_definition_name(Recipe))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}
