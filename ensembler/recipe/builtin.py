"""The built-in recipes. Each is `NAME.yaml`, with any data in the sibling directory `NAME`."""

import shutil
from pathlib import Path

from ensembler.errors import OutputError, RecipeError, suggest_name


def list_builtin_recipes() -> dict[str, Path]:
    """They are inside an installed package, and at the root of a source checkout."""
    package = Path(__file__).parent.parent
    directory = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def read_description(path: Path) -> str:
    """The comment on a recipe's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def locate_recipe(recipe: str) -> Path:
    """A recipe's file, from its path, a run directory or a built-in recipe's name."""
    path, builtin_recipes = Path(recipe), list_builtin_recipes()
    if path.is_file():
        return path
    if recipe in builtin_recipes:
        return builtin_recipes[recipe]
    if (path / "recipe.yaml").is_file():
        return path / "recipe.yaml"
    if path.is_dir():
        raise RecipeError(
            f"{recipe} is a directory without recipe.yaml. Pass a recipe's .yaml file or a run directory."
        )
    raise RecipeError(
        f"{recipe}: no such file, and no built-in recipe has that name. {suggest_name(recipe, builtin_recipes)}"
    )


def copy_recipe(name: str, destination: Path) -> Path:
    """Copy a built-in recipe to a `.yaml` file or into a directory, along with its data."""
    builtin_recipes = list_builtin_recipes()
    if name not in builtin_recipes:
        raise RecipeError(f"No built-in recipe is named {name!r}. {suggest_name(name, builtin_recipes)}")
    target = destination if destination.suffix in (".yaml", ".yml") else destination / builtin_recipes[name].name
    data_directory, data_target = builtin_recipes[name].with_suffix(""), target.with_name(name)
    for path in (target, data_target) if data_directory.is_dir() else (target,):
        if path.exists():
            raise OutputError(f"{path} already exists. Copy the recipe to another directory.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if data_directory.is_dir():
            shutil.copytree(data_directory, data_target, copy_function=shutil.copyfile)
        shutil.copyfile(builtin_recipes[name], target)
    except OSError as error:
        raise OutputError(f"{target}: cannot be written ({error.strerror}).") from error
    return target
