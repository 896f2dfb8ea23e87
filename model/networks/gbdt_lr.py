"""GBDT + LR (He et al., ADKDD 2014): the leaf that a row reaches in each boosted tree is a field.

Spark fits the trees, and the leaves are found as each batch is made. Trees see only a field's
commonest values, so the features keep their own weights beside the leaves.
"""

from xdeepfm.configs.schema import Model
from xdeepfm.model.fields import Field, Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.network import Network


class GBDTLR(Network):
    def build(self, config: Model) -> None:
        trees = config.trees
        rows = 2 + 2**trees.depth  # as in any table, rows 0 and 1 are reserved
        leaves = [Field(f"tree {t}", f"tree {t}", rows) for t in range(trees.count)]
        if trees.keep_features:
            kept = self.choose(config.linear, crosses=True)
        else:  # no tree splits on a vector
            kept = [member for member in self.choose(trees, least=0) if member.projected]
        self.fields, self.dense_fields = leaves + kept, []
        self.weights = self.first_order()
        self.count = trees.count
        # The trees were fitted to the very rows that the LR learns from, and they all say much the
        # same. So beside the features, they count as one field together.
        self.scale = 1 / trees.count if trees.keep_features else 1

    def towers(self, inputs: Inputs) -> Towers:
        weights = self.weights(inputs)  # (B, trees + m, T)
        return {
            "trees": self.scale * weights[:, : self.count].sum(1),
            "linear": weights[:, self.count :].sum(1),
        }
