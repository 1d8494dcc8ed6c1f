import re
from pathlib import Path

import numpy as np
import pytest

from ensembler.cli import main
from samples import make_embeddings, make_predictions

SKLEARN_RUN = str(Path(__file__).parents[1] / "fixtures/format_1/runs/concat_sklearn")


@pytest.mark.parametrize(("command", "create_pool"), [("blend", make_predictions), ("concat", make_embeddings)])
def test_set_example_in_help_works_with_default_search(command, create_pool, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    example = re.search(r"such\s+as\s+(\S+=\S+)", capsys.readouterr().out)[1]
    pool, y = create_pool("regression")
    first, second, *_ = pool.values() if isinstance(pool, dict) else pool
    np.save("a.npy", first), np.save("b.npy", second), np.save("y.npy", y)
    options = ["--labels", "y.npy", "--metric", "rmse", "--holdout", "0", "--out", "run"]
    assert main([command, "a.npy", "b.npy", *options, "--set", example]) == 0


@pytest.mark.parametrize(("flags", "message"), [([], "pass --trust"), (["--trust"], "has no Keras form")])
def test_export_passes_trust_to_load(flags, message, capsys):
    main(["export", SKLEARN_RUN, "--out", "model.keras", *flags])
    assert message in capsys.readouterr().err
