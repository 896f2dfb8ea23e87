"""Opens a bundle, and scores encoded rows on one machine. It needs neither Spark nor TorchRec."""

import dataclasses
import functools
import logging
import math
import os
import sys
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import is_own_model
from xdeepfm.configs.schema import Data
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.model.cin.kernels import Kernels
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.fields import InputLayout, Inputs
from xdeepfm.model.layers.gemm import Linear
from xdeepfm.model.native import build
from xdeepfm.model.network import Network
from xdeepfm.model.scoring import freeze, in_context
from xdeepfm.model.tasks import scores
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.artifacts.overlay import Arrays, BundleArrays
from xdeepfm.pipelines.evaluation.metrics import sigmoid
from xdeepfm.pipelines.features import background, hashing
from xdeepfm.pipelines.features.bags import Column, Encoded, EncodedRows, GatheredRows, as_arrow
from xdeepfm.pipelines.features.encoder import Encoder, Names
from xdeepfm.pipelines.features.forest import Forest
from xdeepfm.pipelines.features.kinds.base import Counts, Learned
from xdeepfm.pipelines.features.positions import TaskScores, position_indices, read_positions
from xdeepfm.pipelines.lookups.online import ModelLookups
from xdeepfm.pipelines.networks.build import build_network, task_specs
from xdeepfm.pipelines.networks.pooling import BATCH_ROWS, Pooling
from xdeepfm.pipelines.networks.positions import (
    PositionEffect,
    at_logged_positions,
    describe_effects,
)
from xdeepfm.pipelines.networks.readers import table_reader, vocabulary_reader
from xdeepfm.pipelines.readers.records import Problems, Records
from xdeepfm.pipelines.scoring.inputs import ModelInputs
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
MAX_CACHED_CONTEXTS = 8  # the sets of context features for which a specialised network is kept
_MAX_ROUNDING_ERROR = 5e-5  # the relative difference between two identical rows' probabilities

AllowedClasses = Collection[str | type]  # the custom models that may run, as classes or by name
Predictions = dict[str, np.ndarray]  # `probability`, and then each other task by its name


def require_allowed_class(bundle: Bundle, allow: AllowedClasses) -> None:
    """Refuses a custom model class that the caller has not named.

    A bundle may have come from anyone, and importing a module runs its code.
    """
    name = bundle.config["model"]["name"]
    if not is_own_model(name) or name in allow:
        return
    module, _, class_name = name.partition(":")
    imported = vars(sys.modules[module]).get(class_name) if module in sys.modules else None
    if not (isinstance(imported, type) and imported in allow):
        raise UserError(
            f"The model at {bundle.url} is of the class {name!r}, and loading a model never "
            "imports code that you have not named. If you trust that class, name it: --allow on "
            "the command line, allow= in Python, or retrain.allow in a config."
        )


class BasePredictor:
    """Encodes raw rows exactly as the bundle's training did. Subclasses score the encoded rows.

    The bundle's arrays are memory-mapped from private copies. With `in_place`, local files are
    mapped directly, which is safe only for a caller that holds their lock. `draft` replaces the
    published lookups, so that new ones can be tried before they are published.
    """

    layout: InputLayout

    def __init__(
        self, url: str | Bundle, draft: StoredLookups | None = None, in_place: bool = False
    ) -> None:
        self.bundle, self.arrays = _map_bundle(url, in_place)
        self.config = config = self.bundle.settings()
        self.tasks = list(config.tasks)  # the names of the tasks besides the main one
        fields = self.bundle.fields

        self.encoder = Encoder(config.features, config.tasks)
        self.lookups = ModelLookups(self.bundle, config.data, draft, in_place)
        self.inputs = ModelInputs(config.data, config.features, config.tasks, self.lookups.plan)
        self.learned = Learned(
            fitted={name: info.fitted for name, info in fields.items() if info.fitted},
            lookup=vocabulary_reader(self.arrays.vocabulary),
            is_whole=True,
        )
        self.forest = Forest(self.bundle.forest) if self.bundle.forest else None
        self.counts = {name: Counts() for name in fields}  # covers the rows that `encode` has seen

    def encode(self, records: Records, data: Data) -> pa.RecordBatch:
        """Returns the readable rows, encoded as a dataset's shards would hold them."""
        data = self.with_model_settings(data)
        parsed = self.encoder.parse(self.with_lookups(records, data), data)
        rows = pa.record_batch(self.encoder.encode(parsed, self.learned))
        if records.problems:
            rows = rows.filter(records.readable())
        for name, counts in self.counts.items():
            counts.add(self.encoder.kinds[name].count(name, rows))
        return rows

    def with_model_settings(self, data: Data) -> Data:
        """Keeps the input's format from `data`, and takes the meaning of cells from the model."""
        keys = ("missing", "time", "time_format", "aggregates")
        return dataclasses.replace(data, **{key: getattr(self.config.data, key) for key in keys})

    def with_lookups(self, records: Records, data: Data, features: Names = None) -> Records:
        if not self.config.data.has_lookups:
            return records

        def absent(name: str) -> UserError:
            return UserError(f"The rows have no column {name!r}, which the model's lookups need.")

        return self.lookups.enrich(records, data, self.encoder.columns(features), absent)

    def take_counts(self) -> dict[str, Counts]:
        """Returns each feature's counts since the last call, and resets them."""
        counts, self.counts = self.counts, {name: Counts() for name in self.counts}
        return counts

    def predictions(self, rows: Encoded) -> Predictions:
        raise NotImplementedError

    def predictions_in_context(
        self, rows: EncodedRows, context: EncodedRows, shared: frozenset[str]
    ) -> Predictions:
        """Scores rows that take the features in `shared` from the context's single row."""
        repeated = as_arrow(context).take(np.zeros(len(rows), np.int64))
        for key, column in rows.columns.items():
            repeated = repeated.append_column(key, column.to_arrow())
        return self.predictions(repeated)


class Predictor(BasePredictor):
    """Scores encoded rows with the bundle's network, in PyTorch."""

    def __init__(
        self,
        url: str | Bundle,
        kernels: Kernels | None = None,
        draft: StoredLookups | None = None,
        allow: AllowedClasses = (),
        in_place: bool = False,
    ) -> None:
        super().__init__(url, draft, in_place)
        require_allowed_class(self.bundle, allow)
        config, tasks = self.config, task_specs(self.config, self.bundle.task_infos)
        self.network = build_network(
            config.model, config.features, self.bundle.fields, 0, tasks, self.bundle.positions
        )
        weights = {
            name: torch.tensor(values)
            for name, values in self.arrays.network.items()
            if not name.startswith(background.PREFIX)
        }
        try:
            self.network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"The weights at {self.bundle.url} do not fit {config.model.name} as it is now. "
                f"Use the code that it was trained with. {' '.join(str(error).split())[:300]}"
            ) from None
        freeze(self.network, kernels)
        _use_one_thread_after_fork()
        if kernels is None:
            _build_kernels(self.network)
        self.layout = self.network.input_layout()
        self._table_readers = {
            name: table_reader(self.arrays.table(name)) for name in self.network.groups
        }
        self._pooling = Pooling(self.network, self._table_readers)
        self._for_context = functools.lru_cache(MAX_CACHED_CONTEXTS)(self._specialise)
        self.shift = math.log(config.data.keep_negatives)  # corrects logits for down-sampling

    @property
    def tables(self) -> Arrays:
        """The arrays of a whole bundle's tables file. A chained bundle's are copied to memory."""
        if self.arrays.overlay is None:
            return self.arrays.base_tables
        return {name: array.joined() for name, array in self.arrays.whole_tables().items()}

    def predictions(self, rows: Encoded) -> Predictions:
        return self.to_predictions(self.scores(rows))

    def predictions_in_context(
        self, rows: EncodedRows, context: EncodedRows, shared: frozenset[str]
    ) -> Predictions:
        if self.forest or len(shared) == len(self.encoder.kinds):
            return super().predictions_in_context(rows, context, shared)
        network, pooling = self._for_context(shared)
        return self.to_predictions(self._run(network, pooling.batches(rows, context)))

    def logits(self, rows: Encoded) -> np.ndarray:
        """Returns the main task's logits, (B,)."""
        return self.scores(rows)[:, 0]

    def scores(self, rows: Encoded) -> np.ndarray:
        """Returns each task's logit or predicted number, (B, T), as model/tasks.py defines them."""
        return self._run(self.network, self.batches(rows))

    def scores_as_logged(self, rows: Encoded, records: Records, data: Data) -> TaskScores:
        """Scores the rows that `encode` has just made of the records, at both positions.

        A position that is absent or cannot be read is unknown, and rejects no row.
        """
        column, positions = self.config.data.position, self.bundle.positions
        if not column:
            return TaskScores(*[self.scores(rows)] * 2)
        indices = np.full(len(records), len(positions))
        if column in records.columns:
            own = dataclasses.replace(records, problems=Problems())
            data = dataclasses.replace(self.with_model_settings(data), position=column)
            keys, _ = read_positions(own, data)
            indices = np.where(own.readable(), position_indices(positions, keys), indices)
        with torch.inference_mode():
            outputs = _outputs(self.network, self.batches(rows))
            shown = self.network.at_positions(outputs, torch.tensor(indices[records.readable()]))
            tasks = self.network.tasks
            return TaskScores(
                *(scores(each, tasks, self.shift).numpy() for each in (outputs, shown))
            )

    def at_logged_positions(self, rows: pa.RecordBatch, outputs: Tensor) -> Tensor:
        """Moves the network's outputs for a shard's rows to the positions where they were shown."""
        return at_logged_positions(self.network, self.bundle.positions, rows, outputs)

    def position_effects(self) -> list[PositionEffect]:
        keep_negatives = self.config.data.keep_negatives
        return describe_effects(self.network, self.bundle.positions, keep_negatives)

    def batches(self, rows: Encoded) -> Iterator[dict[str, Tensor]]:
        """Yields the network's inputs for encoded rows."""
        if not self.forest:
            return self._pooling.batches(rows)
        table, leaves = as_arrow(rows), self.forest.leaves
        parts = (table.slice(start, BATCH_ROWS) for start in range(0, len(table), BATCH_ROWS))
        return (inputs for part in parts for inputs in self._pooling.batches(leaves(part)))

    def _run(self, network: Network, batches: Iterable[Inputs]) -> np.ndarray:
        with torch.inference_mode():
            return scores(_outputs(network, batches), network.tasks, self.shift).numpy()

    def to_predictions(self, task_scores: np.ndarray) -> Predictions:
        predictions = {PROBABILITY: sigmoid(task_scores[:, 0])}
        for index, task in enumerate(self.network.tasks, 1):
            values = task_scores[:, index]
            predictions[task.name] = (
                sigmoid(values) if task.is_binary else values.astype(np.float64)
            )
        return predictions

    def _specialise(self, shared: frozenset[str]) -> tuple[Network, Pooling]:
        """Returns a network and a pooling that do the shared features' work only once."""
        return in_context(self.network, shared), Pooling(self.network, self._table_readers, shared)


def _outputs(network: Network, batches: Iterable[Inputs]) -> Tensor:
    parts = list(map(network.outputs, batches)) or [torch.zeros(0, len(network.bias))]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def equalise_duplicates(predictions: Predictions, rows: EncodedRows) -> Predictions:
    """Gives each row the predictions of the first row that is identical to it.

    A matrix product rounds a row's sums in a way that depends on its position in the batch. So two
    copies of a candidate would differ in their last bits, and could change places in a ranking.
    """
    if len(rows) < 2:
        return predictions
    order = predictions[PROBABILITY].argsort()
    ordered = predictions[PROBABILITY][order]
    (near,) = (ordered[1:] <= ordered[:-1] * (1 + _MAX_ROUNDING_ERROR)).nonzero()
    if not len(near):
        return predictions
    is_suspect = np.zeros(len(rows), bool)  # only rows with nearly equal scores can be duplicates
    is_suspect[order[near]] = is_suspect[order[near + 1]] = True
    suspects, keys = _row_hashes(rows, is_suspect.nonzero()[0])
    if len(set(keys.tolist())) == len(keys):
        return predictions
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    originals = np.arange(len(rows))
    originals[suspects] = suspects[firsts][groups]
    return {name: values[originals] for name, values in predictions.items()}


def _row_hashes(rows: EncodedRows, suspects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns at least those of the suspects that have a duplicate, and a hash of each."""
    if isinstance(rows, GatheredRows):  # a bag's first id and weight say what its second is
        bags = rows.bags
        ends = bags.lengths.cumsum(dtype=np.int32).reshape(bags.lengths.shape)
        firsts = ends[:, suspects] - bags.lengths[:, suspects]
        floats = bags.weights[firsts], rows.numbers[:, suspects]
        cells = np.concatenate([bags.ids[firsts], *(each.view(np.int32) for each in floats)])
        return suspects, hashing.mix(cells + (np.arange(len(cells))[:, None] << 33)).sum(0)
    keys = np.zeros(len(suspects), np.uint64)
    for column in rows.columns.values():  # a column or two tells most rows apart
        keys = hashing.combine(keys, _cell_hashes(column, suspects))
        _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        suspects, keys = suspects[sizes[groups] > 1], keys[sizes[groups] > 1]
        if not len(suspects):
            break
    return suspects, keys


def _cell_hashes(column: Column, rows: np.ndarray) -> np.ndarray:
    """Returns one integer for each of the rows, which is equal for equal cells."""
    bits = column.values.view(f"u{column.values.itemsize}")
    if column.lengths is None:
        return bits[rows]
    lengths = column.lengths[rows].astype(np.int64)
    starts = np.cumsum(column.lengths, dtype=np.int64)[rows] - lengths
    positions = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
    hashes = np.zeros(len(rows), np.uint64)
    entries = hashing.combine(positions, bits[starts.repeat(lengths) + positions])
    np.add.at(hashes, np.arange(len(rows)).repeat(lengths), entries)
    return hashes


def _build_kernels(network: Network) -> None:
    """Compiles the network's C kernels now, so that the first request does not wait for them."""
    needed = {"cin" for module in network.modules() if isinstance(module, CIN)}
    needed |= {"cells", "lookup"} | {
        "sparse" for module in network.modules() if isinstance(module, Linear)
    }
    if not all(map(build.library, needed)):
        _warn_once_of_missing_kernels()


@functools.cache
def _use_one_thread_after_fork() -> None:
    """Avoids a deadlock: a forked child has none of OpenMP's threads, but would wait for them."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@functools.cache
def _warn_once_of_missing_kernels() -> None:
    log.warning(
        "Scoring runs in plain PyTorch, which is slower: no C compiler with OpenMP works here, and "
        "%s has no kernels built for this processor. Install gcc, or copy that folder from a "
        "machine with the same processor.",
        build.cache_folder(),
    )


def _map_bundle(url: str | Bundle, in_place: bool) -> tuple[Bundle, BundleArrays]:
    """Returns the bundle and its arrays.

    If an export replaces the bundle while it is being opened, this opens the new one.
    """
    bundle = url if isinstance(url, Bundle) else find_bundle(url)
    while True:
        try:
            return bundle, bundle.open(in_place)
        except DamagedError:
            failed, bundle = bundle, url if isinstance(url, Bundle) else find_bundle(url)
            if bundle == failed:
                raise
