import pytest

from xdeepfm.configs.schema import Retrain, Train
from xdeepfm.pipelines.retraining.warm_epochs import warm_epochs


@pytest.mark.parametrize(
    ("settings", "new_rows", "epochs"),
    [
        ({}, 5000, 5),  # 25,000 rows with the replayed ones, in 128 steps of 1,024
        ({}, 14_000, 1),
        ({}, 100, 20),
        ({}, 10**8, 1),
        ({}, None, 1),
        ({"replay_rows": 0}, 14_000, 9),
        ({"period": "1h"}, 500, 2),
        ({"warm_steps": None}, 5000, None),
    ],
)
def test_further_epochs_must_fit_in_the_periods_steps(settings, new_rows, epochs):
    assert warm_epochs(Retrain(**settings), Train(), new_rows) == epochs
