"""YAML parsing that records the line of each key.

Every scalar stays a string until the schema converts it. So `1e-4` is a float where a number is expected, and `no`,
`010` and `16:9` are unchanged where a string is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from ensembler.data.option_aliases import OPTION_ALIASES, OptionAlias
from ensembler.data.options import RecipeString
from ensembler.errors import RecipeError

KeyPath: TypeAlias = tuple[str | int, ...]

MAX_RECIPE_BYTES = 2**20
MAX_ALIAS_EXPANSIONS = 10_000
MAX_NESTING_DEPTH = 40
YAML_NULL_TOKENS = ("", "~", "null", "Null", "NULL")


@dataclass
class RecipeDocument:
    """A recipe's unvalidated values. For error messages, `locations` has each key's origin and `name` the file's."""

    values: dict[str, Any]
    name: str = ""
    locations: dict[KeyPath, str] = field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> "RecipeDocument":
        try:
            with path.open("rb") as file:
                text = file.read(MAX_RECIPE_BYTES + 1)
        except OSError as error:
            raise RecipeError(f"{path}: cannot be read ({error.strerror}).") from error
        if len(text) > MAX_RECIPE_BYTES:
            raise RecipeError(f"{path}: a recipe may be at most 1 MB.")
        parser = _YamlParser(str(path), path.absolute().parent)
        values = parser.parse_text(text, ())
        if not isinstance(values, dict):
            raise RecipeError(f"{path}: expected a YAML mapping, such as `metric: accuracy`.")
        return cls(values, str(path), parser.locations)

    def apply_override(self, override: str) -> None:
        """Apply `KEY=VALUE`, where KEY may be dotted and VALUE is YAML or else a glob."""
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise RecipeError(f"{override!r}: expected KEY=VALUE, such as search.step=0.05.")
        keys, parser = tuple(key.split(".")), _YamlParser(f"the setting {override!r}", None)
        self.set_value(keys, text if text.startswith("*") else parser.parse_text(text, keys), parser.name)

    def set_value(self, keys: tuple[str, ...], value: Any, location: str) -> None:
        mapping = self.values
        for key in keys[:-1]:
            if isinstance(child := mapping.get(key), list):
                raise RecipeError(f"{location}: {key} is a list, so its items cannot be set. Replace the whole list.")
            # A bare name is short for {use: name}. Copied, because a YAML alias may share the mapping.
            mapping[key] = dict(child) if isinstance(child, dict) else {} if child is None else {"use": child}
            mapping = mapping[key]
        mapping[keys[-1]] = value
        self.locations = {path: origin for path, origin in self.locations.items() if path[: len(keys)] != keys}
        self.locations[keys] = location

    def get_value(self, keys: tuple[str, ...]) -> Any:
        """The value at `keys`, or None if it is unset."""
        value: Any = self.values
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def get_location(self, keys: KeyPath) -> str:
        """The location of `keys`, or of its nearest ancestor that has one."""
        matches = (
            self.locations[keys[:length]] for length in range(len(keys), 0, -1) if keys[:length] in self.locations
        )
        return next(matches, self.name)


def build_document(
    options: Mapping[str, Any], format_name: Callable[[str], str], aliases: Mapping[str, OptionAlias] = OPTION_ALIASES
) -> RecipeDocument:
    """The recipe for the `options` that are not None. Errors name an option by `format_name`."""
    document = RecipeDocument({})
    if options.get("fixed_weights") is not None:
        if options.get("search") not in (None, "fixed"):
            raise RecipeError(f"{format_name('fixed_weights')} replaces the search. Remove {format_name('search')}.")
        options = {**options, "search": "fixed"}
    for name, alias in aliases.items():
        if (value := options.get(name)) is not None:
            is_singleton = alias.is_repeatable and isinstance(value, list) and len(value) == 1
            document.set_value(tuple(alias.key.split(".")), value[0] if is_singleton else value, format_name(name))
    return document


def convert_paths_to_strings(value: Any) -> Any:
    """Recursively converts path objects to strings, and tuples to lists."""
    if isinstance(value, Mapping):
        return {key: convert_paths_to_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_paths_to_strings(item) for item in value]
    return fspath(value) if isinstance(value, PathLike) else value


class _YamlParser:
    def __init__(self, name: str, directory: Path | None) -> None:
        self.name, self.directory = name, directory
        self.locations: dict[KeyPath, str] = {}
        self.visited_nodes: set[yaml.Node] = set()
        self.alias_count = 0

    def parse_text(self, text: bytes | str, keys: KeyPath) -> Any:
        try:
            self._check_limits(text)
            node = yaml.compose(text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            is_alias_error = "alias" in f"{error.context} {error.problem}"
            hint = ' A value that starts with * needs quotes, as in "*.npy".' if is_alias_error else ""
            raise RecipeError(
                f"{self._format_location(error.problem_mark)}: not valid YAML: {error.problem}.{hint}"
            ) from error
        except yaml.YAMLError as error:
            raise RecipeError(f"{self.name}: not valid UTF-8 text. Save it as UTF-8.") from error
        return None if node is None else self._convert_node(node, keys)

    def _check_limits(self, text: bytes | str) -> None:
        """Streams the parser's events, so that a recipe over a limit is rejected before its node graph is built."""
        depth = alias_count = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            alias_count += isinstance(event, yaml.AliasEvent)
            if depth > MAX_NESTING_DEPTH + 1:
                raise RecipeError(f"{self.name}: nested more than {MAX_NESTING_DEPTH} deep.")
            if alias_count > MAX_ALIAS_EXPANSIONS:
                raise RecipeError(
                    f"{self._format_location(event.start_mark)}: aliases repeat over {MAX_ALIAS_EXPANSIONS:,} values."
                )

    def _format_location(self, mark: Any) -> str:
        return f"{self.name}, line {mark.line + 1}" if self.directory else self.name

    def _convert_node(self, node: yaml.Node, keys: KeyPath) -> Any:
        self.alias_count += node in self.visited_nodes
        self.visited_nodes.add(node)
        location = self._format_location(node.start_mark)
        if self.alias_count > MAX_ALIAS_EXPANSIONS or len(keys) > MAX_NESTING_DEPTH:
            raise RecipeError(
                f"{location}: aliases repeat over {MAX_ALIAS_EXPANSIONS:,} values, "
                f"or nest over {MAX_NESTING_DEPTH} deep."
            )
        if node.tag.rpartition(":")[2] not in ("str", "seq", "map"):
            raise RecipeError(f"{location}: a recipe takes no tags; found {node.tag!r}.")
        self.locations.setdefault(keys, location)
        if isinstance(node, yaml.ScalarNode):
            if node.style is None and node.value in YAML_NULL_TOKENS:
                return None
            text = RecipeString(node.value)
            text.directory = self.directory or Path.cwd()
            return text
        if isinstance(node, yaml.SequenceNode):
            return [self._convert_node(item, (*keys, index)) for index, item in enumerate(node.value)]
        mapping: dict[str, Any] = {}
        for key, item in node.value:
            location = self._format_location(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise RecipeError(f"{location}: a key must be a scalar.")
            if key.value in mapping:
                raise RecipeError(f"{location}: the key {key.value!r} is repeated. Keep one.")
            self.locations[*keys, key.value] = location
            mapping[key.value] = self._convert_node(item, (*keys, key.value))
        return mapping
