import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from ensembler.errors import RecipeError
from ensembler.recipe.builtin import list_builtin_recipes
from ensembler.recipe.schema import build_json_schema
from ensembler.recipe.validation import read_recipe
from samples import REGISTRY

MINIMAL_RECIPE = "candidates: {use: predictions, files: oof}\nmetric: accuracy\n"


def parse_recipe(text, *overrides, out=None):
    Path("job").mkdir(exist_ok=True)
    Path("job/r.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_recipe("job/r.yaml", overrides, REGISTRY, out)


def test_read_recipe_parses_scientific_notation():
    assert parse_recipe(MINIMAL_RECIPE + "search: {use: greedy_blend, min_gain: 1e-4}").search.min_gain == 0.0001


@pytest.mark.parametrize("text", ["no", "010", "16:9", "0x224", "1e3", "2024-01-01"])
def test_read_recipe_preserves_strings_through_round_trip(text):
    recipe = parse_recipe(MINIMAL_RECIPE + f"labels:\n  positive: {text}")
    assert recipe.labels.positive == text and parse_recipe(recipe.to_yaml()) == recipe


def test_read_recipe_parses_leading_zero_as_decimal():
    assert parse_recipe(MINIMAL_RECIPE + "holdout: 010").holdout == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("holdout: 0x224", "r.yaml, line 3: holdout: expected a valid integer"),
        ("holdout: 16:9", "line 3: holdout: expected a valid integer"),
        ("holdout: 1", "line 3: holdout: expected 2 or more folds"),
        ("holdot: 5", "line 3: holdot: there is no such key. Did you mean 'holdout'"),
        ("search: gredy_blend", "line 3: search: there is no strategy .* Did you mean 'greedy_blend'"),
        ("search:\n  use: nested\n  inner:\n    use: greedy_blend\n    stp: 1", "line 7: search.inner.stp: .*'step'"),
        ("search: {use: greedy_blend, step: 2}", "search.step: expected less than or equal to 1; found '2'"),
        ("search: {step: 0.1}", "line 3: search: expected a name"),
        ("metric: rmse", "line 3: the key 'metric' is repeated"),
        ("out: *.npy", "line 3: .* needs quotes"),
        ("out: !!python/object/apply:os.getcwd []", "line 3: a recipe takes no tags"),
        ("out: &a [*a]", "aliases"),
        ("#" * 2**20, "at most 1 MB"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases"),
    ],
    ids=lambda value: value[:30],
)
def test_recipe_error_names_file_line_and_key(text, message):
    with pytest.raises(RecipeError, match=message):
        parse_recipe(MINIMAL_RECIPE + text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_recipe_accepts_windows_encodings(encoding):
    assert parse_recipe(MINIMAL_RECIPE.replace("\n", "\r\n").encode(encoding)) == parse_recipe(MINIMAL_RECIPE)


def test_paths_resolve_against_recipe_but_overrides_against_working_directory(tmp_path):
    recipe = parse_recipe(MINIMAL_RECIPE, "labels.path=train.csv", out="here")
    assert recipe.candidates.files == str(tmp_path / "job" / "oof")
    assert (recipe.labels.path, recipe.out) == (str(tmp_path / "train.csv"), str(tmp_path / "here"))


def test_override_expands_bare_name_and_is_named_in_errors():
    assert (
        parse_recipe(
            MINIMAL_RECIPE + "search: nested", "search.inner=caruana", "search.inner.rounds=3"
        ).search.inner.rounds
        == 3
    )
    with pytest.raises(RecipeError, match="the setting 'seed=x': seed: expected a valid integer"):
        parse_recipe(MINIMAL_RECIPE, "seed=x")


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_builtin_recipe_matches_json_schema(name):
    schema, resolved = json.loads(json.dumps(build_json_schema(REGISTRY))), read_recipe(name, (), REGISTRY).to_yaml()
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(yaml.safe_load(list_builtin_recipes()[name].read_text()))
    assert validator.is_valid(yaml.safe_load(resolved))
    assert not validator.is_valid(yaml.safe_load(resolved) | {"metric": "nothing"})
