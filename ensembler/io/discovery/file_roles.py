"""Classification of files by their names."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from ensembler.io.discovery.candidate_names import count_common_parts, make_model_key, split_path, strip_fold_number
from ensembler.io.formats import name_keywords
from ensembler.io.formats.name_keywords import has_only_words, has_word, split_words

FileRole: TypeAlias = Literal["oof", "test", "data", "other"]

_TEMPLATE_WORDS = frozenset(("sample", "example"))
_ROW_INDEX_ENDINGS = (("indices",), ("indexes",), ("idx",), ("idxs",))


class _FileName(NamedTuple):
    stem: str
    marker: str
    """The stem, or else the nearest directory like `oof` or `test_preds`, that has a test or out-of-fold keyword."""


class _RoleRule(NamedTuple):
    name: str
    role: FileRole
    matches: Callable[[_FileName], bool]


def _is_submission_template(name: _FileName) -> bool:
    return has_word(name.stem, name_keywords.TEST) and split_words(name.stem)[0] in _TEMPLATE_WORDS


def _has_test_keyword(name: _FileName) -> bool:
    return has_word(name.marker, name_keywords.TEST) and "oof" not in split_words(name.marker)


def _has_only_data_keywords(name: _FileName) -> bool:
    return has_only_words(name.stem, name_keywords.DATA) and not has_only_words(name.stem, name_keywords.AMBIGUOUS)


_ROLE_RULES = (
    _RoleRule("submission_template", "data", _is_submission_template),
    _RoleRule("row_indices", "data", lambda name: split_words(name.stem)[-1:] in _ROW_INDEX_ENDINGS),
    _RoleRule("test_keyword", "test", _has_test_keyword),
    _RoleRule("out_of_fold_keyword", "oof", lambda name: has_word(name.marker, name_keywords.OUT_OF_FOLD)),
    _RoleRule("only_data_keywords", "data", _has_only_data_keywords),
    _RoleRule("no_keyword", "other", lambda name: True),
)
"""The first rule that matches gives a file its role."""


def _find_role_rule(stem: str, *directories: str) -> _RoleRule:
    """`directories` are ordered from the file's parent upward."""
    parts = [stem, *(directory for directory in directories if has_only_words(directory, name_keywords.ROLE))]
    marker_keywords = name_keywords.TEST | name_keywords.OUT_OF_FOLD
    name = _FileName(stem, next((part for part in parts if has_word(part, marker_keywords)), ""))
    return next(rule for rule in _ROLE_RULES if rule.matches(name))


def is_named_as_predictions(path: Path) -> bool:
    """Whether the file's name has a word such as `oof`, `predictions` or `backtest`."""
    return has_word(split_path(path)[-1], name_keywords.PREDICTION | name_keywords.FORECAST)


class FileRoles:
    """Only the part of each path below the common parent directory is considered."""

    def __init__(self, paths: Sequence[Path]) -> None:
        prefix_length = count_common_parts([path.parts[:-1] for path in paths])
        self._parts = {path: split_path(path)[prefix_length:] for path in paths}
        self._rules = {path: _find_role_rule(*reversed(parts)) for path, parts in self._parts.items()}

    def get_role(self, path: Path) -> FileRole:
        return self._rules[path].role

    def is_auxiliary(self, path: Path) -> bool:
        """The last word decides: `train_log` is a log, and `log_reg` is not."""
        stem = self.get_stem(path)
        if has_only_words(stem, name_keywords.DATA | name_keywords.AUXILIARY):
            return True
        # An array has no header to tell `lgb_all_features` from features, so only its whole name counts.
        if self.get_role(path) == "oof" or path.suffix == ".npy":
            return False
        words = [word for word in split_words(stem) if not word.isdigit() and word != "v"]
        return not name_keywords.AUXILIARY.isdisjoint(words[-1:])

    def get_model_key(self, path: Path) -> str:
        return make_model_key(strip_fold_number(self._parts[path])[0])

    def get_stem(self, path: Path) -> str:
        return self._parts[path][-1]

    def find_test_files(self, paths: Sequence[Path]) -> set[Path]:
        """Return the `paths` that are named as test predictions of other `paths`."""
        roles = {path: self.get_role(path) for path in paths}
        if set(roles.values()) <= {"oof"} or set(roles.values()) <= {"other"}:
            return set()
        oof_keys = {self.get_model_key(path) for path in paths if roles[path] == "oof"}
        training_keys = {self.get_model_key(path) for path in paths if roles[path] != "test"}

        def is_test_file(path: Path) -> bool:
            if roles[path] == "other":  # `pred_X` next to `oof_X`
                relative_path = "/".join(self._parts[path])
                return self.get_model_key(path) in oof_keys and has_word(relative_path, name_keywords.PREDICTION)
            # A word such as `sub` in the middle of a name may be part of the model's name.
            words = split_words(self.get_stem(path))
            return roles[path] == "test" and (
                (bool(oof_keys) and not name_keywords.TEST.isdisjoint((*words[:1], *words[-1:])))
                or self.get_model_key(path) in training_keys
                or (bool(training_keys) and name_keywords.ROLE.issuperset(words))
            )

        return set(filter(is_test_file, paths))
