"""A history: values in their order, oldest first, in the table of a target feature.

It is stored as a bag of mean weights, which is what first-order weights and trees take, and with
its length as a dense value. model/layers/attention.py pools its embeddings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from xdeepfm.configs.checks import require, require_features
from xdeepfm.configs.schema import MAX_SEQUENCE, Feature
from xdeepfm.pipelines.features.bags import IDS, VALUE, WEIGHTS, Column
from xdeepfm.pipelines.features.kinds.base import Ids, Learned, ModelInputs, Parsed
from xdeepfm.pipelines.features.kinds.multi import Multi

DEFAULT_LENGTH = 50


class History(Multi):
    options = frozenset({"column", "share", "target", "missing", "separator", "max_length"})

    def check(self, name: str) -> None:
        feature, key = self.features[name], f"features.{name}"
        require(
            feature.target is not None,
            f"{key}.target is not set. Name the feature that its values are compared with, such "
            "as the item.",
        )
        target = str(feature.target)
        require_features([target], f"{key}.target", self.features)
        require(
            "share" in self.kinds[target].options and self.kinds[target] is not self,
            f"{key}.target must name a categorical or multi feature.",
        )
        require(
            feature.share in (None, target, self.table(name)),
            f"{key}.share must be {self.table(name)!r}: a sequence uses its target's table.",
        )
        require(
            self.longest_bag(name) <= MAX_SEQUENCE,
            f"{key}.max_length must be at most {MAX_SEQUENCE:,}.",
        )
        require(feature.separator != "", f"{key} has an empty separator.")

    def table(self, name: str) -> str:
        target = str(self.features[name].target)
        return self.features[target].share or target

    def stored_columns(self, name: str) -> list[str]:
        return [IDS, WEIGHTS, VALUE]

    def model_inputs(self, name: str) -> ModelInputs:
        return ModelInputs(sequence=self.longest_bag(name), target=self.features[name].target)

    def longest_bag(self, name: str) -> int:
        return self.features[name].max_length or DEFAULT_LENGTH

    def as_bag(self, name: str) -> Feature:
        length = self.longest_bag(name)
        return replace(self.features[name], max_length=length, keep="last", pooling="mean")

    def encode(
        self, names: Sequence[str], parsed: Mapping[str, Parsed], learned: Learned, ids: Ids
    ) -> dict[str, Column]:
        columns = super().encode(names, parsed, learned, ids)
        for name in names:
            columns[f"{VALUE}:{name}"] = Column(np.asarray(parsed[name].lengths, np.float32))
        return columns
