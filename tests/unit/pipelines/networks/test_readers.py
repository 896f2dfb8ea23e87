"""The kernels that find keys and pool rows, against NumPy and PyTorch."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from xdeepfm import Scorer
from xdeepfm.model.native import build
from xdeepfm.pipelines.artifacts.overlay import VocabularyIndex
from xdeepfm.pipelines.features.bags import UNKNOWN
from xdeepfm.pipelines.networks.readers import vocabulary_reader


@given(st.sampled_from([0, 1, 2, 17, 5000]), st.sampled_from([3, 20, 63]), st.integers(0, 9))
def test_keys_are_found_however_unevenly_they_lie(count, bits, seed):
    draw = np.random.default_rng(seed)
    keys = np.unique(draw.integers(-(2**bits), 2**bits, count))
    ids = draw.integers(2, 2**31, len(keys), np.int32)
    wanted = np.concatenate([keys, keys[:300] + 1, [-(2**63), 2**63 - 1, 0]])
    by_key = dict(zip(keys.tolist(), ids.tolist(), strict=True))
    found = vocabulary_reader(VocabularyIndex(keys, ids, None))(wanted)
    assert found.tolist() == [by_key.get(key, UNKNOWN) for key in wanted.tolist()]


def test_scores_are_the_same_with_no_compiler(trained, rows, monkeypatch):
    rows = [row | {"price": float(row["price"] or "nan")} for row in rows]
    context = {key: rows[0][key] for key in ("user", "history")}
    candidates = [{key: row[key] for key in row if key not in context} for row in rows]

    def scores():
        scorer = Scorer(trained)
        ranked = [probability for _, probability in sorted(scorer.rank(context, candidates))]
        return [*scorer.score(rows), *scorer.score(rows[:1]), *ranked]

    with_kernels = scores()
    monkeypatch.setattr(build, "library", lambda name: None)
    np.testing.assert_allclose(scores(), with_kernels, atol=1e-6)
