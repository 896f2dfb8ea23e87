"""Writes a checkpoint as a bundle, in one process that holds one block of rows at a time."""

import contextlib
import dataclasses
import functools
import logging
import math
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow.compute as pc
import torch

from xdeepfm.configs.schema import Config
from xdeepfm.configs.syntax import Tree
from xdeepfm.model.network import Network
from xdeepfm.model.scoring import freeze
from xdeepfm.pipelines.artifacts import chains, owned
from xdeepfm.pipelines.artifacts.arrays import BlockedArray, table_arrays
from xdeepfm.pipelines.artifacts.bundle import (
    CHANGES,
    NETWORK,
    TABLES,
    VOCABULARY,
    Bundle,
    BundleSource,
)
from xdeepfm.pipelines.artifacts.bundle_changes import NewContent, find_changes
from xdeepfm.pipelines.artifacts.checkpoint import Checkpoint
from xdeepfm.pipelines.artifacts.dataset import SPLITS, StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import vocabulary_parts
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.overlay import Arrays, KeysAndIds
from xdeepfm.pipelines.artifacts.run import (
    RunFolder,
    read_trial_rows,
    remove_other_trial_rows,
    write_trial_rows,
)
from xdeepfm.pipelines.artifacts.tensors import BLOCK_VALUES, TensorPart, TensorReader
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.features import background
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.forest import open_forest
from xdeepfm.pipelines.networks.build import network_for, require_same_towers, with_widths
from xdeepfm.pipelines.resume import runs
from xdeepfm.pipelines.resume.datasets import locked_dataset
from xdeepfm.pipelines.sources.sql.syntax import overridden_options
from xdeepfm.pipelines.storage import DamagedError, naming_full_disks
from xdeepfm.pipelines.storage.lock import Lock
from xdeepfm.pipelines.training.export_sample import ExportSample, describe_rounding, is_notable

log = logging.getLogger(__name__)
TINY = 1e-15  # products of smaller values are subnormal, which a CPU is very slow at
# Is given the new bundle, and any lookups as they are and as they will be. It raises to refuse.
Check = Callable[[Bundle, tuple[StoredLookups, StoredLookups] | None], None]


def export(
    config: Config, check: Check = lambda bundle, lookups: None, parent: str | None = None
) -> str:
    """Runs the export stage, and returns the bundle's URL.

    A bundle that will be served needs a `check`. A candidate is checked when it is promoted.
    `parent` is the folder of the version that a candidate started from. The bundle is whole unless
    it can inherit most of that version's.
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
                _write_bundle(
                    url, best, dataset, config, parent, lambda bundle: check(bundle, lookups)
                )
            remove_other_trial_rows(config.output, dataset.fingerprint)
    log.info("The model is at %s", url)
    return url


def is_promoted(output: str) -> bool:
    """Returns whether a folder is that of a retraining version, which has no encoded rows left."""
    found = chains.version_of(output)
    return found is not None and Registry(found[0]).version(found[1]) is not None


def _write_bundle(
    url: str,
    checkpoint: Checkpoint,
    dataset: StoredDataset,
    config: Config,
    parent: str | None,
    check: Callable[[Bundle], None],
) -> None:
    data, model = config.data, config.model
    source = BundleSource(dataset=dataset.fingerprint, run=checkpoint.run, step=checkpoint.step)
    # A bundle may be passed on, so it names none of the input files.
    settings: Tree = {
        "data": dataclasses.asdict(data) | dict.fromkeys(SPLITS),
        "features": {
            name: dataclasses.asdict(feature) | {"vectors": None}
            for name, feature in with_widths(dataset.features, config.widths).items()
        },
        "model": dataclasses.asdict(model),
    }
    if config.tasks:
        settings["tasks"] = {name: dataclasses.asdict(task) for name, task in config.tasks.items()}
    if config.blend:
        settings["blend"] = dict(config.blend)
    if data.sql and (options := overridden_options(config.spark.conf)):
        settings["spark"] = {"conf": options}  # so that `predict` runs the query in the same way
    for join in settings["data"]["joins"].values():
        join["url"] = None
    forest = open_forest(model, dataset)
    network = network_for(config, dataset)
    reader = TensorReader(checkpoint.url)
    bundle = Bundle(url, source, settings, dataset.fields, forest.description if forest else None)
    bundle.lookups, bundle.task_infos = dataset.lookups, dataset.task_infos
    bundle.positions = dataset.positions
    towers, dtype = _towers(reader, network), config.export.tables
    towers |= _background(url, dataset, config.output)
    bundle.table_rows = {
        name: {table: members[0].rows for table, members in group.tables().items()}
        for name, group in network.groups.items()
    }
    sample = None if is_promoted(config.output) else ExportSample(network, dataset, forest, dtype)

    def table_blocks(group: str, table: str) -> Iterator[np.ndarray]:
        blocks = _table_blocks(reader, network, group, table)
        return sample.watched(group, table, blocks) if sample else blocks

    def measure_and_check(written: Bundle) -> None:
        if sample:
            freeze(network)
            written.distributions, written.rounding = sample.measure()
        elif old := Bundle.read(url):  # a promoted version's validation rows are gone
            written.distributions = old.distributions
            is_alike = old.rounding and old.rounding["tables"] == dtype
            written.rounding = old.rounding if is_alike else None
        check(written)

    content = NewContent(
        bundle.table_rows,
        {name: group.width for name, group in network.groups.items()},
        dtype,
        table_blocks,
        functools.partial(_vocabulary_blocks, dataset),
    )
    tables: dict[str, BlockedArray] = {}
    float32_size = 0
    for name, rows in bundle.table_rows.items():
        shape = sum(rows.values()), content.widths[name]
        tables |= table_arrays(name, shape, functools.partial(_group_blocks, content, name), dtype)
        float32_size += 4 * math.prod(shape)
    whole = {TABLES: tables, VOCABULARY: _vocabulary(dataset)}
    whole_bytes = sum(array.nbytes for arrays in whole.values() for array in arrays.values())
    with contextlib.ExitStack() as stack:
        changes = _inherit(bundle, content, whole_bytes, parent, stack) if parent else None
        files = {NETWORK: towers, **({CHANGES: changes} if changes else whole)}
        bundle.write(files, measure_and_check)
    if changes:
        log.info(
            f"The bundle stores only what changed: {bundle.files[CHANGES] / 1e6:,.2f} MB in place "
            f"of {whole_bytes / 1e6:,.2f} MB."
        )
    if bundle.rounding:
        level = logging.WARNING if is_notable(bundle.rounding) else logging.INFO
        size = sum(array.nbytes for array in tables.values())
        log.log(level, describe_rounding(bundle.rounding, size, float32_size))


def _inherit(
    bundle: Bundle, content: NewContent, whole_bytes: int, parent: str, stack: contextlib.ExitStack
) -> dict[str, BlockedArray] | None:
    """Adds the bundle to its parent's chain and returns its changes, unless it should be whole.

    The changes can be read until `stack` is closed.
    """
    try:
        earlier = Bundle.read(RunFolder(parent).model_url)
        if not (earlier and earlier.table_rows and chains.can_inherit(earlier.url, bundle.url)):
            return None
        allowance = chains.allowance(whole_bytes, chains.sizes(earlier.links()))
        if not allowance:
            return None
        arrays = earlier.open(in_place=True)
    except DamagedError as error:
        log.warning("The bundle is written whole, since its parent's cannot be read. %s", error)
        return None
    with naming_full_disks("the bundle's changes"):
        scratch = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        changes = find_changes(content, arrays, allowance, scratch)
        scratch.flush()
    if changes:
        bundle.inherit_from(earlier)
    return changes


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


def _background(url: str, dataset: StoredDataset, output: str) -> dict[str, BlockedArray]:
    """Draws explanations' background. A promoted version has no rows left, and keeps its own."""
    if not is_promoted(output):
        return background.draw(dataset)
    arrays: Arrays = {}
    with contextlib.suppress(DamagedError):
        arrays = old.network_arrays() if (old := Bundle.read(url)) else {}
    return {
        name: BlockedArray.of(array)
        for name, array in arrays.items()
        if name.startswith(background.PREFIX)
    }


def _table_blocks(
    reader: TensorReader, network: Network, name: str, table: str
) -> Iterator[np.ndarray]:
    """Yields one table of the named group in blocks of rows."""
    group, stored = network.groups[name], reader.exported(f"tables/{name}/{table}")
    rows, block_rows = group.tables()[table][0].rows, max(1, BLOCK_VALUES // group.width)
    for start in range(0, rows, block_rows):
        block = torch.empty(min(block_rows, rows - start), group.width)
        reader.load([(stored, TensorPart(block, (start, 0), (rows, group.width)))])
        yield block.masked_fill_(block.abs() < TINY, 0).numpy()


def _group_blocks(content: NewContent, group: str) -> Iterator[np.ndarray]:
    for table in content.table_rows[group]:
        yield from content.table_blocks(group, table)


def _vocabulary_blocks(dataset: StoredDataset) -> Iterator[KeysAndIds]:
    for values in vocabulary_parts(dataset, ["key", "id"]):
        known = values.filter(pc.is_valid(values["id"]))
        yield known["key"].to_numpy(), known["id"].to_numpy()


def _vocabulary(dataset: StoredDataset) -> dict[str, BlockedArray]:
    def blocks(column: int) -> Iterator[np.ndarray]:
        for block in _vocabulary_blocks(dataset):
            yield block[column]

    tables = Encoder(dataset.features).vocabularies()
    infos = (dataset.fields[name] for name in tables)
    count = sum(info.table_rows - FIRST_ID - info.free_rows for info in infos)
    return {
        "keys": BlockedArray(np.int64, (count,), blocks(0)),
        "ids": BlockedArray(np.int32, (count,), blocks(1)),
    }
