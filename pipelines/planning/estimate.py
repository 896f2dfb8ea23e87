"""Estimates each stage's machines, disk and time for a number of rows.

Each time is a fixed start-up cost, plus work that grows with the rows or with the tables. A figure
comes from the config's own smaller run where that can tell, and is otherwise assumed.
"""

import math
from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.arrays import stored_dtype
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.engine.base import MIN_OVERHEAD_MB, worker_megabytes
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.planning import inputs as assumed
from xdeepfm.pipelines.planning.hardware import Hardware, place
from xdeepfm.pipelines.planning.inputs import Input, Inputs, format_seconds
from xdeepfm.pipelines.planning.small_run import SmallRun
from xdeepfm.pipelines.planning.training import TrainingEstimate
from xdeepfm.pipelines.sources.partitions import PARTITION_BYTES
from xdeepfm.pipelines.training.distributed.sizing import Placement, SizedModel
from xdeepfm.pipelines.training.memory import format_bytes, row_bytes, table_bytes, tower_bytes

EXECUTOR_CORES = 4
PREPROCESS_SECONDS = 3600  # decides the number of executors, if none is given
BUNDLE_BYTES_PER_VALUE = 12  # of a vocabulary: its key and its id


@dataclass(frozen=True)
class Estimate:
    rows: int
    executors: int
    executor_cores: int
    executor_bytes: float  # its heap, and its Python workers
    preprocess_seconds: float
    scratch_bytes: float  # on all executors' own disks
    work_bytes: float  # in the dataset's folder, only while it is built
    dataset_bytes: float
    table_rows: int  # summed over the features that own a table
    table_bytes: float  # with their optimiser state
    rank_bytes: float  # the peak host memory of the fullest rank
    train_seconds: float | None  # None on GPUs whose speed is neither measured nor given
    checkpoint_bytes: float  # of one
    checkpoints: int  # the most that exist at once
    export_seconds: float
    bundle_bytes: float
    inputs: list[Input]


class Estimator:
    """Chooses the cluster for a config and a number of rows, and then estimates the stages."""

    def __init__(self, config: Config, rows: int, hardware: Hardware) -> None:
        self.config, self.rows, self.hardware = config, rows, hardware
        self.small, self.inputs = SmallRun.open(config), Inputs()
        self.scale = rows / self.small.rows if self.small else 1
        self.model, self.splits = self._tables_and_splits()
        self.values_per_row = sum(max(1, f.values_per_row) for f in self.model.fields.values())
        self.placement = self._placement()

    def estimate(self) -> Estimate:
        config, network = self.config, self.placement.network
        cores = self.hardware.executor_cores or _spark_number(config, "cores") or EXECUTOR_CORES
        executors, preprocess_seconds = self._preprocessing(cores)
        workers = MIN_OVERHEAD_MB + cores * worker_megabytes(len(config.features))
        scratch, work, dataset = self._disk()
        checkpoint, bundle = self._checkpoint_bytes(network), self._bundle_bytes(network)
        training = TrainingEstimate(
            config,
            self.splits,
            self.values_per_row,
            self.placement,
            checkpoint,
            self.small,
            self.inputs,
        )
        train_seconds = training.seconds(self.hardware.rows_per_second)
        return Estimate(
            rows=self.rows,
            executors=executors,
            executor_cores=cores,
            executor_bytes=cores * assumed.HEAP_BYTES_PER_CORE + workers * 2**20,
            preprocess_seconds=preprocess_seconds,
            scratch_bytes=scratch,
            work_bytes=work,
            dataset_bytes=dataset,
            table_rows=sum(self.table_rows().values()),
            table_bytes=table_bytes(network, config.train).total(),
            rank_bytes=training.rank_bytes,
            train_seconds=train_seconds,
            checkpoint_bytes=checkpoint,
            # Beside the latest ones are the best, and the one that is being written.
            checkpoints=min(training.saves, config.train.checkpoint.keep + 2),
            export_seconds=self._export_seconds(bundle),
            bundle_bytes=bundle,
            inputs=self.inputs,
        )

    def table_rows(self) -> dict[str, int]:
        return {
            info.table: info.table_rows for info in self.model.fields.values() if info.table_rows
        }

    def _tables_and_splits(self) -> tuple[SizedModel, dict[str, int]]:
        small, name = self.small, "table sizes"
        if small is None:
            self.inputs.assumed(name, "the largest that the config allows", "there is no dataset")
            data = self.config.data
            held_out = {"valid": data.split.valid, "test": data.split.test}
            shares = {"train": 1 - sum(held_out.values()), **held_out}
            splits = {name: math.ceil(share * self.rows) for name, share in shares.items()}
            return SizedModel.largest(self.config), splits
        if self.scale < 1:
            raise UserError(
                f"--rows is {self.rows:,}, and the dataset at {small.dataset.url} was made from "
                f"{small.rows:,} rows. A plan scales up from it, so give at least that many."
            )
        if small.dataset.parent:
            self.inputs.assumed(name, "as they are", "a warm start's counts show no growth")
        else:
            value = f"fitted to the counts in {small.rows:,} rows"
            self.inputs.measured(name, value, "your dataset")
            if self.scale > 1:
                self.inputs.assumed("the larger log", "more rows of the same mix", "it is not read")
        splits = {
            name: round(self.scale * each.rows) for name, each in small.dataset.splits.items()
        }
        return small.model(self.scale), splits

    def _placement(self) -> Placement:
        """With `train.device=auto`, this plans for GPUs if the user has used or described any."""
        hardware, train = self.hardware, self.config.train
        record = self.small.training.record if self.small and self.small.training else None
        ran_on_gpus = bool(record and record["device"] == "cuda")
        described = hardware.ranks or hardware.ranks_per_node or hardware.gpu_bytes
        device = hardware.device or train.device
        if device == "auto":
            has_gpus = ran_on_gpus or described or hardware.rows_per_second or train.host_cache
            device = "cuda" if has_gpus else "cpu"
        if device == "cuda":
            cluster = hardware.gpus()
            if record and ran_on_gpus and not hardware.ranks:
                cluster = cluster.with_at_least(record["ranks"])
        elif train.host_cache:
            raise UserError("train.host_cache needs GPUs, and train.device is cpu.")
        elif record and not ran_on_gpus and train.nproc == 1:
            cluster = hardware.cpus(record["ranks"], record["usage"]["ranks_per_node"])
        else:
            cluster = hardware.cpus(train.nproc, train.nproc)
        return place(self.model, cluster, may_grow=not hardware.ranks)

    def _preprocessing(self, cores: int) -> tuple[int, float]:
        """Returns the number of executors, and the seconds that they take."""
        work, start = self._preprocessing_costs()
        usage = self.small.preprocessing if self.small else None
        size = self.rows * self.values_per_row * assumed.INPUT_BYTES_PER_VALUE
        tasks = math.ceil((usage["input_bytes"] * self.scale if usage else size) / PARTITION_BYTES)
        executors = (
            self.hardware.executors
            or _spark_number(self.config, "instances")
            or math.ceil(min(tasks, work / PREPROCESS_SECONDS) / cores)
        )
        return executors, start + work / min(tasks, executors * cores)

    def _preprocessing_costs(self) -> tuple[float, float]:
        """Returns the core-seconds for all rows, and the fixed seconds."""
        usage = self.small.preprocessing if self.small else None
        work = self.rows * self.values_per_row * assumed.PREPROCESS_SECONDS_PER_VALUE
        start, source, is_measured = float(assumed.SPARK_START_SECONDS), assumed.PROJECT, False
        if usage and (engine := usage["engine"]) and engine["on_spark"]:
            busy = min(engine["cores"], math.ceil(usage["input_bytes"] / PARTITION_BYTES))
            warming = busy * assumed.CORE_WARM_UP_SECONDS
            if is_measured := engine["core_seconds"] > 2 * warming:
                own = engine["core_seconds"] - warming
                work, start = own * self.scale, max(0, usage["preprocessing"] - own / busy)
                source = "your dataset"
            else:
                source += ", since your dataset is too small to time"
        elif usage and engine and engine["core_seconds"] >= assumed.TIMEABLE_LOCAL_SECONDS:
            work = engine["core_seconds"] * assumed.SPARK_OVER_LOCAL * self.scale
            source = f"your dataset's time without Spark, times {assumed.SPARK_OVER_LOCAL}"
        rate = f"{self.rows / work:,.0f} rows/s on 1 core"
        started = source if is_measured else assumed.PROJECT
        self.inputs.append(Input("preprocessing", rate, is_measured, source))
        self.inputs.append(Input("starting Spark", format_seconds(start), is_measured, started))
        return work, start

    def _disk(self) -> tuple[float, float, float]:
        """Returns the bytes of Spark's scratch, of the build's temporary files, and of the rest."""
        small = self.small
        usage = small.preprocessing if small else None
        stored = dict(usage["stored_bytes"]) if usage else {}
        engine = usage["engine"] if usage else None

        def scaled(name: str, measured: float | None, per_value: float) -> float:
            size = (
                measured * self.scale if measured else self.rows * self.values_per_row * per_value
            )
            source = "your dataset" if measured else assumed.PROJECT
            value = f"{size / self.rows:,.0f} bytes a row"
            self.inputs.append(Input(name, value, bool(measured), source))
            return size

        shards = sum(stored.pop(name, 0) for name in SPLITS)
        dataset = scaled("encoded rows", shards, assumed.SHARD_BYTES_PER_VALUE)
        temporary = usage["work_bytes"] if usage else None
        work = scaled("temporary files", temporary, assumed.WORK_BYTES_PER_VALUE)
        spilled = engine["scratch_bytes"] if engine else None
        scratch = scaled("Spark's scratch", spilled, assumed.SCRATCH_BYTES_PER_VALUE)
        if small and stored:
            dataset += stored.pop("vocabulary", 0) * small.distinct_growth(self.scale)
            dataset += stored.pop("lookups", 0) * self.scale * bool(self.config.data.aggregates)
            return scratch, work, dataset + sum(stored.values())
        return scratch, work, dataset + self._values() * assumed.VOCABULARY_BYTES_PER_ENTRY

    def _values(self) -> int:
        """Counts the values that have an id in a vocabulary."""
        tables = Encoder(self.model.features).vocabularies()
        return sum(self.model.fields[table].table_rows for table in tables)

    def _checkpoint_bytes(self, network: Network) -> float:
        """A checkpoint has neither the tables' padding nor the towers' gradients."""
        train = self.config.train
        tables = sum(
            members[0].rows * row_bytes(group, train, group.width).total
            for group in network.groups.values()
            for members in group.tables().values()
        )
        return tables + tower_bytes(network, train) - _weight_bytes(network)

    def _bundle_bytes(self, network: Network) -> float:
        size = _weight_bytes(network) + BUNDLE_BYTES_PER_VALUE * self._values()
        for group in network.groups.values():
            dtype = stored_dtype(self.config.export.tables, group.width)
            scale_bytes = 4 * (dtype == "int8")
            rows = sum(members[0].rows for members in group.tables().values())
            size += rows * (group.width * dtype.itemsize + scale_bytes)
        return size

    def _export_seconds(self, bundle_bytes: float) -> float:
        """The report samples a bounded number of rows, so only the writing grows."""
        usage = self.small.export if self.small else None
        seconds, rate = float(assumed.EXPORT_START_SECONDS), assumed.EXPORT_SECONDS_PER_BYTE
        size = usage["bundle_bytes"] if usage else 0
        if usage:
            seconds = usage["starting_seconds"] + usage["writing_seconds"] + usage["report_seconds"]
            rate = usage["writing_seconds"] / size if size >= assumed.TIMEABLE_BYTES else rate
        if size >= assumed.TIMEABLE_BYTES:
            self.inputs.measured("export", f"{format_bytes(1 / rate)}/s", "your run")
        else:
            self.inputs.assumed("export", f"{format_bytes(1 / rate)}/s")
        return seconds + rate * (bundle_bytes - size)


def estimate(config: Config, rows: int, hardware: Hardware) -> Estimate:
    """Estimates a run of the config on a log of this many rows, over all splits."""
    return Estimator(config, rows, hardware).estimate()


def _weight_bytes(network: Network) -> int:
    return 4 * sum(parameter.numel() for parameter in network.parameters())


def _spark_number(config: Config, key: str) -> int | None:
    value = str(config.spark.conf.get(f"spark.executor.{key}", ""))
    return int(value) if value.isdecimal() else None
