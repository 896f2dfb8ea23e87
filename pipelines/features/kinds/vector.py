"""A vector feature is a list of numbers of one length, such as a text's or an image's embedding.

Its table has a row for a missing vector and one for any other. The network adds a projection of the
standardised numbers to that row.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from xdeepfm.configs.checks import require
from xdeepfm.configs.schema import MAX_VECTOR
from xdeepfm.pipelines.features.bags import FIRST_ID, IDS, MISSING, VALUE, Column
from xdeepfm.pipelines.features.cells import ColumnContext
from xdeepfm.pipelines.features.kinds.base import (
    Fitted,
    Ids,
    InferredOptions,
    Kind,
    Learned,
    ModelInputs,
    Observations,
    Parsed,
)
from xdeepfm.pipelines.features.kinds.numeric import CLIP
from xdeepfm.pipelines.features.sketch import Moments, Sketch
from xdeepfm.pipelines.features.vectors import to_vectors


class Vector(Kind):
    options = frozenset({"column", "length", "separator", "missing"})
    json_types = ("array", "string")
    can_be_crossed = False

    def check(self, name: str) -> None:
        require(self.features[name].separator != "", f"features.{name} has an empty separator.")

    def stored_columns(self, name: str) -> list[str]:
        return [IDS, VALUE]

    def model_inputs(self, name: str) -> ModelInputs:
        return ModelInputs(projected=self.features[name].length or 1)

    def has_vocabulary(self, name: str) -> bool:
        return False

    def parse(self, name: str, cells: pa.Array, context: ColumnContext) -> Parsed:
        feature = self.features[name]
        vectors = to_vectors(cells, context, feature.separator)
        lengths = vectors.lengths
        if feature.length:
            wrong, expected = (
                (lengths > 0) & (lengths != feature.length),
                f"it has {feature.length}",
            )
        else:
            wrong, expected = lengths > MAX_VECTOR, f"the limit is {MAX_VECTOR:,}"
        context.reject(wrong, lambda row: f"a vector of length {lengths[row]:,}, where {expected}")
        vectors = vectors.of_rows(~wrong)
        return Parsed(lengths=vectors.lengths, vectors=vectors)

    def observe(self, name: str, cells: Parsed, files: np.ndarray) -> Observations:
        assert cells.lengths is not None
        if self.features[name].length:
            return Counter()
        lengths, counts = np.unique(cells.lengths[cells.lengths > 0], return_counts=True)
        return Counter(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))

    def infer_options(self, name: str, found: Observations) -> InferredOptions:
        """Takes the length that most rows have."""
        length = max(sorted(found), key=found.__getitem__)
        return InferredOptions({"length": length}, changes_rows=len(found) > 1)

    def sketch(self, name: str, cells: Parsed, trained_on: np.ndarray) -> Sketch | None:
        """Summarises the vectors.

        If their lengths differ, the rows are surveyed again and this is dropped.
        """
        assert cells.vectors is not None
        vectors = cells.vectors.of_rows(trained_on)
        count, length = int((vectors.lengths > 0).sum()), vectors.lengths.max(initial=0)
        if not count:
            return Sketch()
        mean = np.bincount(vectors.places, vectors.values, length) / count
        squares = np.bincount(vectors.places, (vectors.values - mean[vectors.places]) ** 2, length)
        zeros = count - np.bincount(vectors.places, minlength=length)
        return Sketch(by_length={int(length): Moments(count, mean, squares + zeros * mean**2)})

    def fit(self, name: str, sketch: Sketch) -> Fitted:
        length = self.features[name].length or 1
        moments = sketch.by_length.get(length, Moments(0, np.zeros(length), np.zeros(length)))
        return {"mean": moments.mean.tolist(), "deviation": moments.deviation}

    def encode(
        self, names: Sequence[str], parsed: Mapping[str, Parsed], learned: Learned, ids: Ids
    ) -> dict[str, Column]:
        """Standardises the vectors. A missing one is stored as an empty list."""
        columns = {}
        for name in names:
            vectors, fitted = parsed[name].vectors, learned.fitted[name]
            assert vectors is not None
            present = vectors.lengths > 0
            scores = np.zeros((present.sum(), len(fitted["mean"])))
            scores[(np.cumsum(present) - 1)[vectors.rows], vectors.places] = vectors.values
            scores -= fitted["mean"]
            scores /= fitted["deviation"]
            values = scores.clip(-CLIP, CLIP, out=scores).astype(np.float32).ravel()
            columns[f"{IDS}:{name}"] = Column(np.where(present, FIRST_ID, MISSING).astype(np.int32))
            columns[f"{VALUE}:{name}"] = Column(values, vectors.lengths)
        return columns

    def table_rows(self, name: str, fitted: Fitted, vocabulary_size: int) -> int:
        return FIRST_ID + 1
