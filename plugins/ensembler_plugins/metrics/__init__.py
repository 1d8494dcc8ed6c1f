"""The built-in metrics."""

from ensembler import Metric, hookimpl
from ensembler_plugins.metrics import (
    classification,
    per_group,
    probabilistic,
    query_ranking,
    ranking,
    regression,
    survival,
    top_k,
)


@hookimpl
def ensembler_metrics() -> list[type[Metric]]:
    return [
        classification.Accuracy,
        classification.BalancedAccuracy,
        classification.F1,
        classification.F1Macro,
        classification.F1Micro,
        classification.FBeta,
        classification.Mcc,
        classification.QuadraticKappa,
        probabilistic.LogLoss,
        probabilistic.KlDivergence,
        probabilistic.Brier,
        top_k.TopKAccuracy,
        top_k.MapAtK,
        ranking.RocAuc,
        ranking.PartialAuc,
        ranking.NormalizedGini,
        ranking.AveragePrecision,
        ranking.Spearman,
        regression.Rmse,
        regression.Mse,
        regression.Mae,
        regression.Pinball,
        regression.Rmsle,
        regression.Mape,
        regression.Smape,
        regression.R2,
        regression.Pearson,
        survival.ConcordanceIndex,
        query_ranking.Ndcg,
        query_ranking.MeanAveragePrecision,
        per_group.PerGroup,
    ]
