"""Tokenization of column and file names, and the keywords that classify them."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOGIT = _make_word_set("logit logits")
PROBABILITY = LOGIT | _make_word_set("prob probs proba probas probability probabilities softmax")
PREDICTION = PROBABILITY | _make_word_set("pred preds predict predicted prediction predictions oof oofs yhat hat ypred")
SCORE = _make_word_set("p score scores output outputs estimate forecast")
"""Ambiguous keywords for a prediction."""
EMBEDDING = _make_word_set("emb embs embedding embeddings vector vectors")
CLASS = _make_word_set("c cl cls class")
LABEL = _make_word_set("target targets label labels y ytrue true truth actual actuals gt ground class observed")
ID = _make_word_set("id ids uid uuid guid key filename fname")
INDEX = _make_word_set("index idx unnamed")
FOLD = _make_word_set("fold folds kfold split cv")
REPEAT = _make_word_set("rep repeat seed tta bag")
MODEL = _make_word_set("model models estimator algorithm learner classifier regressor candidate")
FORECAST = _make_word_set("forecast forecasts backtest backtests hindcast")
DIAGNOSTIC = _make_word_set(
    "lower upper lo hi std stdev sd sigma variance width halfwidth error err residual resid threshold"
)
"""Keywords for a column that describes a prediction, such as a bound of its interval or its error."""
LOSS = _make_word_set("loss logloss mae mse rmse mape smape wis crps ae se ape")
TRAINING_LOG = _make_word_set("iter iteration iterations epoch epochs importance importances")
"""Keywords for a column of a training log or of feature importances."""
WEIGHT = _make_word_set("weight weights")
OUT_OF_FOLD = _make_word_set("oof oofs val valid validation holdout")
TEST = _make_word_set("test tests sub subs subm submit submission submissions")
AMBIGUOUS = _make_word_set("x y data meta set")
"""Keywords that name a data file as often as a model."""
DATA = LABEL | ID | FOLD | WEIGHT | AMBIGUOUS | _make_word_set("train training metadata features groups classes")
AUXILIARY = _make_word_set(
    "features metadata folds log logs history importance importances metrics summary config params leaderboard coefs"
)
"""Final words of the names of files that hold no predictions."""
ROLE = PREDICTION | OUT_OF_FOLD | TEST | _make_word_set("train new y")
"""Keywords that identify a file's role rather than its model."""

_CAMEL_CASE_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD_PATTERN = re.compile(r"\d+|[^\W\d_]+")


@lru_cache(maxsize=1 << 16)
def split_words(name: str) -> tuple[str, ...]:
    """Return the lowercase words and numbers in `name`: `imageID_07` has `image`, `id` and `7`."""
    words = _WORD_PATTERN.findall(_CAMEL_CASE_PATTERN.sub(" ", unicodedata.normalize("NFKC", name)).casefold())
    return tuple((word.lstrip("0") or "0") if word.isdigit() else word for word in words)


_NUMBER_OR_WORD = re.compile(r"(?:(?<=[_=\s(])-)?\d+(?:[.,]\d+)*(?:e[+-]?\d+)?|[^\W\d_]+")


@lru_cache(maxsize=1 << 16)
def split_keeping_numbers(name: str) -> tuple[str, ...]:
    """Return the lowercase words and the verbatim numbers in `name`: `LR0.010_wd1e-3` has `0.010` and `1e-3`.

    A hyphen is a minus sign only after another separator, as in `shift_-1`.
    """
    return tuple(_NUMBER_OR_WORD.findall(_CAMEL_CASE_PATTERN.sub(" ", unicodedata.normalize("NFKC", name)).casefold()))


def join_words(tokens: Iterable[str]) -> str:
    """Join `tokens` into a separator-independent key in which adjacent numbers stay distinct."""
    return "".join(f"{token}." if token.isdigit() else token for token in tokens)


@lru_cache(maxsize=1 << 16)
def normalize_name(name: str) -> str:
    """Return `name` without case, spaces and punctuation."""
    return join_words(split_words(name)) or name.strip()


def has_word(name: str, vocabulary: frozenset[str]) -> bool:
    return not vocabulary.isdisjoint(split_words(name))


def has_only_words(name: str, vocabulary: frozenset[str]) -> bool:
    return bool(split_words(name)) and vocabulary.issuperset(split_words(name))


def is_id(name: str) -> bool:
    return has_word(name, ID) and not has_word(name, FOLD | PREDICTION | LABEL)


def is_index(name: str) -> bool:
    """Return whether `name` is what pandas, R or a spreadsheet calls a column of row numbers."""
    return (
        not name
        or split_words(name)[:1] == ("unnamed",)
        or (has_only_words(name, INDEX | {"level", "0"}) and has_word(name, INDEX))
    )


def is_label(name: str) -> bool:
    return has_only_words(name, LABEL) or (
        has_word(name, _make_word_set("true truth actual")) and not has_word(name, PREDICTION)
    )


def strip_replicate_number(tokens: tuple[str, ...], keywords: frozenset[str]) -> tuple[str, ...]:
    """Remove each of `keywords` that precedes a number, with that number, as in `fold 3` or `seed 42`."""
    keyword_indices = {
        index for index in range(len(tokens) - 1) if tokens[index] in keywords and tokens[index + 1].isdigit()
    }
    return tuple(
        token for index, token in enumerate(tokens) if index not in keyword_indices and index - 1 not in keyword_indices
    )
