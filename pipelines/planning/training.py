"""Estimates training's time and memory, for tables that have been placed on a cluster."""

import math
from dataclasses import dataclass

from xdeepfm.configs.schema import Config, Train
from xdeepfm.pipelines.planning import inputs as assumed
from xdeepfm.pipelines.planning.inputs import Inputs, counted, format_seconds
from xdeepfm.pipelines.planning.small_run import SmallRun, SmallTraining
from xdeepfm.pipelines.resume.schedule import Schedule
from xdeepfm.pipelines.training.distributed.sizing import Placement
from xdeepfm.pipelines.training.evaluate import EVIDENCE_ROWS
from xdeepfm.pipelines.training.memory import format_bytes, tower_bytes
from xdeepfm.pipelines.training.saver import CopyNeed, copies_fit


@dataclass
class Speed:
    """The seconds that all ranks together take for a row."""

    training: float
    validating: float
    evaluating: float  # which also measures slices

    def slower(self, factor: float) -> "Speed":
        return Speed(self.training * factor, self.validating * factor, self.evaluating * factor)

    @classmethod
    def of_training(cls, seconds: float) -> "Speed":
        scoring = seconds / assumed.SCORING_OVER_TRAINING
        return cls(seconds, scoring, scoring)


@dataclass
class TrainingEstimate:
    config: Config
    splits: dict[str, int]  # rows
    values_per_row: float
    placement: Placement
    checkpoint_bytes: float
    small: SmallRun | None
    inputs: Inputs

    def __post_init__(self) -> None:
        self.cluster, self.held = self.placement.cluster, float(self.placement.table_bytes.max())
        self.on_gpus = bool(self.cluster.gpu_bytes)
        self.trained = self.small.training if self.small else None
        # A run on another kind of device still tells when training stops, but no time.
        is_alike = self.trained and (self.trained.record["device"] == "cuda") == self.on_gpus
        self.timed = self.trained if is_alike else None
        self.epochs = self._epochs()
        self.rank_bytes, self.is_copied = self._memory()
        self.saves = _saves(self.config.train, self.splits["train"], self.epochs)

    def seconds(self, rows_per_second: float | None) -> float | None:
        """Returns None for GPUs whose speed is neither measured nor given.

        This also adds the saves that the clock asks for to `saves`.
        """
        speed, train = self._speed(rows_per_second), self.config.train
        if speed is None:
            return None
        rows, valid = self.splits["train"], self.splits["valid"]
        loop = self.epochs * rows * speed.training
        loop += _events(train, rows, self.epochs, train.eval_steps) * valid * speed.validating
        if train.checkpoint.minutes:
            self.saves *= math.ceil(loop / self.saves / (60 * train.checkpoint.minutes))
        start, copy, write, load = self._fixed_costs()
        saving = self.saves * copy + write if self.is_copied else self.saves * write
        return start + load + loop + saving + _evaluated_rows(self.splits) * speed.evaluating

    def _epochs(self) -> float:
        most = self.config.train.epochs
        if self.trained and (last := _last_epoch(self.trained)) < min(
            most, self.trained.config.train.epochs
        ):
            self.inputs.assumed("epochs", f"{last:.3g}", "where your run stopped early")
            return last
        self.inputs.assumed("epochs", str(most), "train.epochs, with no early stop")
        return most

    def _memory(self) -> tuple[float, bool]:
        """Returns a rank's peak host memory, and whether that includes the copy for a save."""
        network, train, name = self.placement.network, self.config.train, "a rank's own memory"
        in_host = not self.on_gpus or bool(train.host_cache)
        saved_share = min(1, self.checkpoint_bytes / self.placement.table_bytes.sum())
        base = assumed.RANK_BYTES + tower_bytes(network, train) * (not self.on_gpus)
        if self.timed:
            usage = self.timed.record["usage"]
            rest = usage["peak_bytes"] - usage["table_bytes"] * in_host
            without_copy = rest - usage["table_bytes"] * saved_share
            base = without_copy if without_copy > base / 2 else rest  # or else it made no copy
            self.inputs.measured(name, f"{format_bytes(base)} beside its tables", "your run")
        else:
            self.inputs.assumed(name, f"{format_bytes(base)} beside its tables")
        working, copy = base + self.held * in_host, self.held * saved_share
        per_node = min(self.cluster.per_node, self.cluster.ranks)
        free = self.cluster.host_bytes - per_node * working
        is_copied = copies_fit([CopyNeed("", int(copy), int(free))] * per_node)
        return working + copy * is_copied, is_copied

    def _speed(self, rows_per_second: float | None) -> Speed | None:
        name, ranks = "training", 1
        if rows_per_second:
            speed = Speed.of_training(1 / rows_per_second)
            self.inputs.assumed(
                name, f"{rows_per_second:,.0f} rows/s on 1 rank", "--rows-per-second"
            )
        elif self.timed:
            speed, ranks = self._measured_speed(self.timed), self.timed.record["ranks"]
        elif self.on_gpus:
            return None
        else:
            network = self.placement.network
            weights = sum(each.numel() for each in network.parameters())
            speed = Speed.of_training(
                self.values_per_row * network.dim * assumed.TRAIN_SECONDS_PER_COLUMN
                + weights * assumed.TRAIN_SECONDS_PER_WEIGHT
            )
            self.inputs.assumed(name, f"{1 / speed.training:,.0f} rows/s on 1 core")
        if ranks == self.cluster.ranks:
            return speed

        unshared = 0 if self.on_gpus else assumed.UNSHARED_STEP
        then, now = (unshared + (1 - unshared) / count for count in (self.cluster.ranks, ranks))
        self.inputs.assumed(
            counted(self.cluster.ranks, "rank"),
            f"{now / then:.3g} times the speed of {ranks}",
            "perfect scaling, which is optimistic" if self.on_gpus else assumed.PROJECT,
        )
        return speed.slower(then / now)

    def _measured_speed(self, run: SmallTraining) -> Speed:
        assert self.small is not None
        record, usage = run.record, run.record["usage"]
        splits = {name: split.rows for name, split in self.small.dataset.splits.items()}
        schedule, history = Schedule(run.config.train, splits["train"]), record["history"]
        stepping = record["seconds"]["training"] - usage["seconds"]["first_step"]
        if stepping > 0 and (rows := schedule.rows_between(1, history[-1]["step"])):
            speed = Speed.of_training(stepping / rows)
        else:
            speed = Speed.of_training(record["seconds"]["training"] / splits["train"])
        # A short pass over held-out rows is mostly fixed costs, so it would mislead.
        if (seconds := record["seconds"]["validating"] / len(history)) >= assumed.TIMEABLE_SECONDS:
            speed.validating = speed.evaluating = seconds / splits["valid"]
        if _evaluated_rows(splits) >= 4 * EVIDENCE_ROWS:
            speed.evaluating = usage["seconds"]["evaluating"] / _evaluated_rows(splits)
        ranks = f"{counted(record['ranks'], 'rank')} of {counted(usage['threads'], 'core')}"
        if self.on_gpus:
            ranks = f"{record['ranks']} x {usage['device_name']}"
        value = f"{1 / speed.training:,.0f} rows/s on {ranks}"
        was, now = map(_speed_settings, (run.config, self.config))
        if changed := [key for key in now if now[key] != was[key]]:
            self.inputs.assumed("training", value, f"your run, which had another {changed[0]}")
        elif stepping < assumed.TIMEABLE_SECONDS:
            self.inputs.assumed("training", value, "your run, which is too short to time well")
        else:
            self.inputs.measured("training", value, "your run")
        return speed

    def _fixed_costs(self) -> tuple[float, float, float, float]:
        """Returns the seconds to start, to copy a save, to write it, and to fill and load."""
        start, spent, size = float(assumed.RANK_START_SECONDS), [0.0] * 3, 0.0
        rates = [
            assumed.COPY_SECONDS_PER_BYTE,
            assumed.WRITE_SECONDS_PER_BYTE,
            2 * assumed.LOAD_SECONDS_PER_BYTE,
        ]
        if run := self.timed:
            assert self.small is not None
            usage, rows = run.record["usage"], self.small.dataset.splits["train"].rows
            seconds, size = usage["seconds"], usage["table_bytes"]
            saves = _saves(run.config.train, rows, _last_epoch(run))
            start = seconds["starting"] + seconds["first_step"]
            copy = run.record["seconds"].get("saving", 0) / saves
            spent = [copy, seconds["finishing"], seconds["filling"] + seconds["loading"]]
            self.inputs.measured("starting the ranks", format_seconds(start), "your run")
        else:
            self.inputs.assumed("starting the ranks", format_seconds(start))
        is_measured = size >= assumed.TIMEABLE_BYTES
        rates = [each / size for each in spent] if is_measured else rates
        copy, write, load = (
            max(0, each + rate * (self.held - size))
            for each, rate in zip(spent, rates, strict=True)
        )
        value = f"{format_bytes(1 / (rates[0] + rates[1]))}/s for each rank"
        if is_measured:
            self.inputs.measured("saving", value, "your run")
        else:
            self.inputs.assumed("saving", value)
        return start, copy, write, load


def _speed_settings(config: Config) -> dict[str, object]:
    """Returns what changes a model's speed, apart from the model's own section."""
    keys = "batch_size", "precision", "table_dtype", "host_cache", "fused_cin", "sharding"
    return {f"train.{key}": getattr(config.train, key) for key in keys} | {"dim": config.widths}


def _last_epoch(run: SmallTraining) -> float:
    return run.record["history"][-1]["epoch"]


def _evaluated_rows(splits: dict[str, int]) -> int:
    """Counts the rows of the final evaluation, whose warnings look at some training rows too."""
    return splits["valid"] + splits.get("test", 0) + min(splits["train"], EVIDENCE_ROWS)


def _events(train: Train, rows: int, epochs: float, interval: int | None) -> int:
    """Counts the steps that end an epoch or an interval."""
    per_epoch = Schedule(train, rows).steps_per_epoch
    steps, interval = round(epochs * per_epoch), interval or per_epoch
    return steps // per_epoch + steps // interval - steps // math.lcm(per_epoch, interval)


def _saves(train: Train, rows: int, epochs: float) -> int:
    """Counts the saves that the steps ask for. The two intervals are taken not to coincide."""
    intervals = train.eval_steps, train.checkpoint.steps
    validations, others = (_events(train, rows, epochs, each) for each in intervals)
    return max(1, validations + others - _events(train, rows, epochs, None))
