import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from ensembler.columns import ngrams
from ensembler.columns.ngrams import NgramBlock
from table_samples import make_rows, make_tickets


def embed_texts(training_texts, texts):
    block = NgramBlock.fit_column("ngrams", make_rows(body=training_texts), "body", seed=0)
    return block.embed_rows(make_rows(body=texts))[0]


def test_ngram_embeddings_keep_the_inner_products_of_sklearn_tfidf():
    texts = make_tickets(20)["body"].to_list()
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit_transform(texts)
    characters = TfidfVectorizer(analyzer="char", ngram_range=(2, 5), sublinear_tf=True).fit_transform(
        [f" {text} " for text in texts]
    )
    embeddings = embed_texts(texts, texts)
    errors = embeddings @ embeddings.T - (words @ words.T + characters @ characters.T).toarray()
    assert np.abs(errors).mean() < 0.02  # Hash collisions account for the rest.


def test_ngram_embedding_is_independent_of_the_other_rows():
    training_texts = make_tickets()["body"].to_list()
    texts = ["a", "", "my card", "東京 😀", " ", "refund twice"]
    separate = np.concatenate([embed_texts(training_texts, [text]) for text in texts])
    np.testing.assert_array_equal(embed_texts(training_texts, texts), separate)


@pytest.mark.parametrize("variant", ["MY CARD", " my \n card ", "\N{FULLWIDTH LATIN SMALL LETTER M}y card"])
def test_ngram_embedding_ignores_case_spacing_and_character_width(variant):
    np.testing.assert_array_equal(*embed_texts(make_tickets()["body"], ["my card", variant]))


def test_ngram_features_have_similar_variances(monkeypatch):
    monkeypatch.setattr(ngrams, "MAX_WIDTH", 64)
    texts = make_tickets(300)["body"]
    deviations = embed_texts(texts, texts).std(axis=0)
    assert len(deviations) == 64 and deviations.max() < 2 * deviations.min()
