"""Writes what `xdeepfm plan` prints."""

import contextlib
import textwrap
from dataclasses import replace

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.planning.estimate import Estimate, Estimator
from xdeepfm.pipelines.planning.hardware import Hardware, place
from xdeepfm.pipelines.planning.inputs import counted, format_seconds
from xdeepfm.pipelines.planning.small_run import SmallRun
from xdeepfm.pipelines.runtime.tables import text_table
from xdeepfm.pipelines.training.distributed import sizing
from xdeepfm.pipelines.training.memory import format_bytes, table_bytes

NAMED = 3  # features in a sentence


def describe_plan(config: Config, rows: int | None, hardware: Hardware) -> str:
    """Describes every stage for a number of rows, or else how the tables are sharded over GPUs."""
    if rows is None:
        require(
            not (hardware.executors or hardware.executor_cores or hardware.rows_per_second),
            "--executors, --executor-cores and --rows-per-second need --rows.",
        )
        small = SmallRun.open(config)
        model = small.model() if small else sizing.SizedModel.largest(config)
        return sizing.describe(config, place(model, hardware.gpus(), may_grow=not hardware.ranks))

    estimator = Estimator(config, rows, hardware)
    found = estimator.estimate()
    inputs = [
        ["measured" if each.is_measured else "assumed", each.name, each.value, each.source]
        for each in sorted(found.inputs, key=lambda each: not each.is_measured)
    ]
    parts = [
        f"{config.model.name} on {rows:,} rows",
        _section("Stages", _stages(found, estimator.placement.cluster), "<><"),
        _section("Tables", _tables(found, estimator), "<><"),
        _section("Disk", _disk(found), "<><"),
        _section("Inputs", inputs, "<"),
        *(textwrap.fill(note, 100, break_on_hyphens=False) for note in _notes(found, estimator)),
    ]
    if hardware.ranks:
        parts.append(sizing.describe(config, estimator.placement))
    return "\n\n".join(parts)


def _section(title: str, rows: list[list[str]], align: str) -> str:
    return f"{title}\n{textwrap.indent(text_table(rows, align), '  ')}"


def _stages(found: Estimate, cluster: sizing.Cluster) -> list[list[str]]:
    executors = (
        f"{counted(found.executors, 'Spark executor')} of {counted(found.executor_cores, 'core')} "
        f"and {format_bytes(found.executor_bytes)}"
    )
    nodes, memory = counted(-(-cluster.ranks // cluster.per_node), "node"), found.rank_bytes
    ranks = f"{counted(cluster.ranks, 'CPU rank')} of {format_bytes(memory)} in {nodes}"
    if cluster.gpu_bytes:
        ranks = (
            f"{counted(cluster.ranks, 'GPU')} of {format_bytes(cluster.gpu_bytes)} in {nodes}, "
            f"and {format_bytes(memory)} of host memory for each GPU"
        )
    training = "unknown" if found.train_seconds is None else format_seconds(found.train_seconds)
    return [
        ["preprocess", format_seconds(found.preprocess_seconds), executors],
        ["train", training, ranks],
        ["export", format_seconds(found.export_seconds), "1 process"],
    ]


def _tables(found: Estimate, estimator: Estimator) -> list[list[str]]:
    sizes = table_bytes(estimator.placement.network, estimator.config.train)
    rows = estimator.table_rows()
    return [
        [
            "all",
            format_bytes(found.table_bytes),
            f"{found.table_rows:,} rows, with optimiser state",
        ],
        *(
            [name, format_bytes(size), f"{rows[name]:,} rows" if name in rows else ""]
            for name, size in sizes.most_common(NAMED)
        ),
    ]


def _disk(found: Estimate) -> list[list[str]]:
    checkpoints = f"{found.checkpoints} at once, of {format_bytes(found.checkpoint_bytes)} each"
    per_executor = format_bytes(found.scratch_bytes / found.executors)
    return [
        [name, format_bytes(size), note]
        for name, size, note in [
            ("dataset", found.dataset_bytes, ""),
            ("temporary files", found.work_bytes, "in the dataset's folder, while it is built"),
            ("Spark's scratch", found.scratch_bytes, f"{per_executor} on each executor's own disk"),
            ("checkpoints", found.checkpoints * found.checkpoint_bytes, checkpoints),
            ("model", found.bundle_bytes, "a server needs as much memory"),
        ]
    ]


def _notes(found: Estimate, estimator: Estimator) -> list[str]:
    notes, small, cluster = [], estimator.small, estimator.placement.cluster
    if (needed := found.rank_bytes * min(cluster.per_node, cluster.ranks)) > cluster.host_bytes:
        notes.append(
            f"A node's ranks may need {format_bytes(needed)} of host memory, and it has "
            f"{format_bytes(cluster.host_bytes)}. Add nodes with --world-size."
        )
    if small and estimator.scale > 1 and (shares := small.turnover()):
        names = sorted(shares, key=lambda name: -shares[name])[:NAMED]
        notes.append(
            f"Many validation values are new: {', '.join(f'{shares[n]:.0%} of {n}' for n in names)}"
            ". If the larger log spans more time, such tables grow faster than this plan says."
        )
    if found.train_seconds is None:
        notes.append(
            "The time on GPUs is unknown until you train this config on one, or give "
            "--rows-per-second. For CPU ranks, set train.device=cpu."
        )
    if not cluster.gpu_bytes:
        with contextlib.suppress(UserError):  # with train.device=cuda, the command says why not
            gpus = replace(estimator.hardware, ranks=None, ranks_per_node=None).gpus()
            count = estimator.model.place_on_enough(gpus).cluster.ranks
            notes.append(
                f"The tables would fit {counted(count, 'GPU')} of "
                f"{format_bytes(gpus.gpu_bytes or 0)}. To plan for that, set train.device=cuda."
            )
    return notes
