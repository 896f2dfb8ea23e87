"""Writes a checkpoint as a bundle, in one process that holds one block of rows at a time."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow.compute as pc
import torch

from xdeepfm.configs.schema import Config
from xdeepfm.configs.syntax import Tree
from xdeepfm.model.fields import TableGroup
from xdeepfm.model.network import Network
from xdeepfm.model.scoring import freeze
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import (
    NETWORK,
    TABLES,
    VOCABULARY,
    BlockedArray,
    Bundle,
    BundleSource,
    table_arrays,
)
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint
from xdeepfm.pipelines.artifacts.dataset import SPLITS, StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import vocabulary_parts
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.run import (
    RunFolder,
    read_trial_rows,
    remove_other_trial_rows,
    write_trial_rows,
)
from xdeepfm.pipelines.artifacts.tensors import BLOCK_VALUES, TensorPart, TensorReader
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.forest import open_forest
from xdeepfm.pipelines.networks.build import network_for, require_same_towers
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.datasets import locked_dataset
from xdeepfm.pipelines.sources.sql.syntax import overridden_options
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.training import rounding

log = logging.getLogger(__name__)
TINY = 1e-15  # products of smaller values are subnormal, which a CPU is very slow at
# Is given the new bundle, and any lookups as they are and as they will be. It raises to refuse.
Check = Callable[[Bundle, tuple[StoredLookups, StoredLookups] | None], None]


def export(config: Config, check: Check = lambda bundle, lookups: None) -> str:
    """Runs the export stage, and returns the bundle's URL.

    A bundle that will be served needs a `check`. A candidate is checked when it is promoted.
    """
    url = RunFolder(config.output).model_url
    with locked_dataset(config) as dataset:
        runs.ConfiguredRun.of(
            config, dataset
        ).trained_checkpoints()  # refuses before the folder is touched
        owned.RUN.take(config.output)
        with Lock(config.output):
            checkpoints = runs.ConfiguredRun.of(config, dataset).trained_checkpoints().checkpoints()
            monitor = config.train.monitor
            best = runs.require_best(config.output, checkpoints, monitor, Checkpoint.damaged)
            # Retraining keeps its lookups itself, so a version's dataset has none.
            own = StoredLookups.read(folder_in(dataset.build_url))
            if rows := read_trial_rows(dataset.build_url, dataset.fingerprint):
                write_trial_rows(config.output, dataset.fingerprint, rows)
            installed = own.installed(folder_in(config.output)) if own else contextlib.nullcontext()
            with installed as lookups:
                _write_bundle(url, best, dataset, config, lambda bundle: check(bundle, lookups))
            remove_other_trial_rows(config.output, dataset.fingerprint)
    log.info("The model is at %s", url)
    return url


def _write_bundle(
    url: str,
    checkpoint: Checkpoint,
    dataset: StoredDataset,
    config: Config,
    check: Callable[[Bundle], None],
) -> None:
    data, model = config.data, config.model
    source = BundleSource(dataset=dataset.fingerprint, run=checkpoint.run, step=checkpoint.step)
    # A bundle may be passed on, so it names none of the input files.
    settings: Tree = {
        "data": dataclasses.asdict(data) | dict.fromkeys(SPLITS),
        "features": {
            name: dataclasses.asdict(feature) | {"vectors": None}
            for name, feature in dataset.features.items()
        },
        "model": dataclasses.asdict(model),
    }
    if config.tasks:
        settings["tasks"] = {name: dataclasses.asdict(task) for name, task in config.tasks.items()}
    if data.sql and (options := overridden_options(config.spark.conf)):
        settings["spark"] = {"conf": options}  # so that `predict` runs the query in the same way
    for join in settings["data"]["joins"].values():
        join["url"] = None
    forest = open_forest(model, dataset)
    network = network_for(config, dataset)
    reader = TensorReader(checkpoint.url)
    bundle = Bundle(url, source, settings, dataset.fields, forest.description if forest else None)
    bundle.lookups, bundle.task_infos = dataset.lookups, dataset.task_infos
    towers, dtype = _towers(reader, network), config.export.tables
    tables: dict[str, BlockedArray] = {}
    blocks, float32_size = {}, 0
    for name, group in network.groups.items():
        shape = sum(members[0].rows for members in group.tables().values()), group.width
        blocks[name] = functools.partial(_table_blocks, reader, name, group)
        tables |= table_arrays(name, shape, blocks[name], dtype)
        float32_size += 4 * math.prod(shape)
    if dtype != "float32":
        freeze(network)
        bundle.rounding = rounding.measure(network, blocks, dtype, dataset, forest)
    bundle.write({NETWORK: towers, TABLES: tables, VOCABULARY: _vocabulary(dataset)}, check)
    if bundle.rounding:
        level = logging.WARNING if rounding.is_notable(bundle.rounding) else logging.INFO
        log.log(level, rounding.describe(bundle.rounding, bundle.files[TABLES], float32_size))


def _towers(reader: TensorReader, network: Network) -> dict[str, BlockedArray]:
    require_same_towers(network, reader)
    values = network.state_dict()
    reader.load(
        [
            (reader.exported(f"network/{name}"), TensorPart.whole(value))
            for name, value in values.items()
        ]
    )
    return {name: BlockedArray.of(value.numpy()) for name, value in values.items()}


def _table_blocks(reader: TensorReader, name: str, group: TableGroup) -> Iterator[np.ndarray]:
    """Yields a group's tables in blocks of rows, end to end."""
    block_rows = max(1, BLOCK_VALUES // group.width)
    for table, members in group.tables().items():
        stored, rows = reader.exported(f"tables/{name}/{table}"), members[0].rows
        for start in range(0, rows, block_rows):
            block = torch.empty(min(block_rows, rows - start), group.width)
            reader.load([(stored, TensorPart(block, (start, 0), (rows, group.width)))])
            yield block.masked_fill_(block.abs() < TINY, 0).numpy()


def _vocabulary(dataset: StoredDataset) -> dict[str, BlockedArray]:
    def blocks(column: str) -> Iterator[np.ndarray]:
        for values in vocabulary_parts(dataset, ["key", "id"]):
            yield values.filter(pc.is_valid(values["id"]))[column].to_numpy()

    tables = Encoder(dataset.features).vocabularies()
    infos = (dataset.fields[name] for name in tables)
    count = sum(info.table_rows - FIRST_ID - info.free_rows for info in infos)
    return {
        "keys": BlockedArray(np.int64, (count,), blocks("key")),
        "ids": BlockedArray(np.int32, (count,), blocks("id")),
    }
