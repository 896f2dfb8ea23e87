"""Applies boosted trees to encoded rows: it builds their inputs, and finds each row's leaves."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import Model, Trees
from xdeepfm.configs.stored import without_stored_defaults
from xdeepfm.pipelines.artifacts.dataset import FieldInfo, StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_trees
from xdeepfm.pipelines.features.bags import FIRST_ID, IDS, MISSING, UNKNOWN, VALUE, bags_of
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.numeric import CLIP
from xdeepfm.pipelines.storage import Json

CATEGORIES = 64  # ids are in order of frequency, so these are a field's commonest values
MEMBERS = 32  # of a multi-valued field, each a yes-or-no input


def choose_inputs(
    encoder: Encoder, fields: Mapping[str, FieldInfo], names: list[str] | None
) -> list[Json]:
    """Lists the trees' inputs.

    Each is a feature's `value`, its `id` as a category, or a `member` of its bag.
    """
    kinds = encoder.kinds
    inputs: list[Json] = []
    for name in names or [name for name in kinds if not kinds[name].model_inputs(name).linear_only]:
        use, rows = kinds[name].tree_input, fields[name].table_rows
        if use == "value":
            inputs.append({"feature": name, "use": use})
        elif use == "member":
            members = range(FIRST_ID, min(rows, FIRST_ID + MEMBERS))
            inputs += [{"feature": name, "use": use, "id": member} for member in members]
        elif rows:
            inputs.append({"feature": name, "use": use, "categories": min(rows, CATEGORIES)})
    return inputs


def input_matrix(rows: pa.RecordBatch, inputs: list[Json]) -> np.ndarray:
    """Returns the (rows, inputs) matrix. A missing number lies below all others."""
    matrix = np.zeros((len(inputs), len(rows)), np.float32)
    for at, entry in enumerate(inputs):
        bags = bags_of(rows, [entry["feature"]])
        owners = np.repeat(np.arange(len(rows)), bags.lengths[0])
        if entry["use"] == "value":
            matrix[at] = rows[f"{VALUE}:{entry['feature']}"].to_numpy()
            matrix[at, owners[bags.ids == MISSING]] = -2 * CLIP
        elif entry["use"] == "member":
            matrix[at, owners[bags.ids == entry["id"]]] = 1
        else:
            matrix[at] = np.where(bags.ids < entry["categories"], bags.ids, UNKNOWN)
    return np.ascontiguousarray(matrix.T)


class Forest:
    """Evaluates stored trees, each of which maps node numbers to splits.

    The root is 1, and the children of n are 2n and 2n + 1. A row goes left if its input is at most
    `threshold` or is in `left`. Below a leaf it always goes left.
    """

    def __init__(self, description: Json) -> None:
        self.description = description
        shape = len(description["trees"]), 2 ** description["depth"]
        self._input, self._threshold = np.zeros(shape, int), np.full(shape, np.inf)
        self._left = np.zeros(shape, np.uint64)  # a bit for each category
        for number, tree in enumerate(description["trees"]):
            for node, split in tree.items():
                at = number, int(node)
                self._input[at] = split["input"]
                self._threshold[at] = split.get("threshold", -np.inf)
                self._left[at] = sum(1 << category for category in split.get("left", []))

    def leaves(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Returns the rows with one more field, `tree t`, for each tree."""
        matrix = input_matrix(rows, self.description["inputs"])
        trees = np.arange(len(self._input))[:, None]
        nodes = np.ones((len(trees), len(rows)), np.int32)
        for _ in range(self.description["depth"]):
            values = matrix[np.arange(len(rows)), self._input[trees, nodes]]
            categories = values.clip(0, CATEGORIES - 1).astype(np.uint64)
            listed = (self._left[trees, nodes] >> categories) & np.uint64(1)
            nodes = 2 * nodes + ((values > self._threshold[trees, nodes]) & (listed == 0))
        ids = nodes - self._input.shape[1] + FIRST_ID
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        return pa.record_batch(
            columns | {f"{IDS}:tree {number}": leaf for number, leaf in enumerate(ids)}
        )


def tree_settings(trees: Trees) -> Json:
    """Returns the settings under which a dataset stores trees.

    A key that was added in a later release counts only where it is set.
    """
    first = {"fields": trees.fields, "count": trees.count, "depth": trees.depth, "lr": trees.lr}
    later = without_stored_defaults(Model(trees=trees), "model").get("trees", {})
    later.pop("keep_features", None)  # which is the LR's affair
    return first | later


def open_forest(model: Model, dataset: StoredDataset) -> Forest | None:
    if not model_spec(model.name).needs_trees:
        return None
    description = read_trees(dataset, tree_settings(model.trees))
    if description is None:
        raise UserError(
            f"{model.name}'s trees are not fitted yet. Run `xdeepfm preprocess` with this config."
        )
    return Forest(description)
