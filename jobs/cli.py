"""The `xdeepfm` command: its arguments and help texts.

commands.py has what each command does, but for those in scoring_commands.py and serve_command.py.
"""

import argparse
import atexit
import contextlib
import gc
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from importlib.metadata import version

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.periods import period_name
from xdeepfm.jobs import commands, scoring_commands, serve_command
from xdeepfm.jobs.console import (
    MODEL_FOLDER,
    RUN_FOLDER,
    Parser,
    add_allow,
    add_config_arguments,
    add_format,
    exit_status,
    show_progress,
    sigterm_as_interrupt,
)

_STAGES = {
    "run": "Preprocess, train, evaluate and export. Finished stages are not run again.",
    "preprocess": "Turn raw logs into vocabularies and Parquet shards.",
    "train": "Start or resume training on train.nproc ranks, and evaluate the best checkpoint.",
    "evaluate": "Write the best checkpoint's metrics to OUTPUT/metrics.json.",
    "export": "Write the best checkpoint as a bundle that scores raw rows, and write report.html.",
}
_COUNT_SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
# Importing torch makes a million lasting objects. Collecting garbage among them, at Python's usual
# rate and again at exit, takes a third of a short command's time.
YOUNG_OBJECTS = 50_000
_RETRAINING_FOLDER = "The output folder of retraining, which is the config's `output`."


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is the command's own
        gc.set_threshold(YOUNG_OBJECTS)
        atexit.register(gc.freeze)
    arguments = parse(argv)
    show_progress()
    with sigterm_as_interrupt():
        return exit_status(lambda: dispatch(arguments))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:  # argparse ends the list of overrides at the first flag
        if "overrides" not in arguments or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def dispatch(arguments: argparse.Namespace) -> None:
    arguments.function(arguments)


def build_parser() -> Parser:
    parser = Parser(
        prog="xdeepfm",
        description="Train click and ranking models. Try `xdeepfm run demo`.",
        epilog=(
            "The exit status is 0 on success, 2 for a bad configuration or input, 3 if a day, a "
            "model or a side table was refused, and 1 for any other failure."
        ),
    )
    parser.add_argument("--version", action="version", version=f"xdeepfm {version('xdeepfm')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(
        name: str,
        function: Callable[[argparse.Namespace], None],
        add_arguments: Callable[[Parser], None],
        summary: str,
    ) -> None:
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.set_defaults(function=function)
        add_arguments(command)

    for name, summary in _STAGES.items():
        add(name, commands.stage, add_config_arguments, summary)
    subparsers.choices["export"].add_argument(
        "--force", action="store_true", help="Replace the model even if a side table looks broken."
    )
    add(
        "predict",
        scoring_commands.predict,
        scoring_commands.add_predict_arguments,
        "Score raw rows, and write one result row for each input row, in order.",
    )
    add(
        "explain",
        scoring_commands.explain,
        scoring_commands.add_explain_arguments,
        "Show each feature's value and its share of a row's logit.",
    )
    add(
        "compare",
        scoring_commands.compare,
        scoring_commands.add_compare_arguments,
        "Measure one or more models on labelled raw rows.",
    )
    add(
        "serve",
        serve_command.serve,
        serve_command.add_serve_arguments,
        "Answer POST /score, /rank and /explain with the current model.",
    )
    add(
        "onnx",
        scoring_commands.onnx,
        scoring_commands.add_onnx_arguments,
        "Write a model's tables and towers as an ONNX graph.",
    )
    add(
        "embeddings",
        commands.embeddings,
        _add_embeddings_arguments,
        "Write a feature's trained embeddings, with their ids.",
    )
    add(
        "init",
        commands.init,
        _add_init_arguments,
        "Infer a config from a sample of a file, and print it.",
    )
    add(
        "plan",
        commands.plan,
        _add_plan_arguments,
        "Estimate the machines, disk and time for a log of any size, and show how the tables would "
        "be sharded. This needs no cluster and no GPU.",
    )
    add(
        "retrain",
        commands.retrain,
        _add_retrain_arguments,
        "Train on a day's data, and promote the model if it passes the gate.",
    )
    add(
        "refresh",
        commands.refresh,
        _add_refresh_arguments,
        "Update the lookups of joins and aggregates, without training.",
    )
    add(
        "versions",
        commands.versions,
        _add_versions_arguments,
        "List the promoted models, and the periods that were refused.",
    )
    add(
        "rollback",
        commands.rollback,
        _add_rollback_arguments,
        "Make an earlier version the current one.",
    )
    add(
        "copy",
        commands.copy,
        _add_copy_arguments,
        "Copy a model, as one whole bundle with its lookups, to a new folder.",
    )
    add(
        "sweep",
        commands.sweep,
        _add_sweep_arguments,
        "Train a grid, as in model.dim=8,16, or search ranges, as in train.deep.lr=log:0.01..1, "
        "and export the best run.",
    )
    add(
        "select",
        commands.select,
        add_config_arguments,
        "Print the config without the features that no task needs, confirmed by training.",
    )
    return parser


def _add_embeddings_arguments(parser: Parser) -> None:
    parser.add_argument("output", metavar="OUTPUT_DIR", help=RUN_FOLDER)
    parser.add_argument("feature", metavar="FEATURE", help="A feature that has a vocabulary.")
    parser.add_argument("file", metavar="FILE", help="The .parquet file to write.")


def _add_init_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="The file, folder, glob or table of raw rows.")
    add(
        "overrides",
        metavar="key=value",
        nargs="*",
        default=[],
        help="Settings that init should not infer, such as data.joins.users.key=buyer_id.",
    )
    add(
        "--label",
        action="append",
        required=True,
        metavar="COLUMN",
        help="The column to predict. Repeat the option for more tasks; the first is the main one.",
    )
    add(
        "--join",
        action="append",
        default=[],
        metavar="TABLE",
        help="A side table to join to the rows, such as users.csv. The option can be repeated.",
    )
    add("--positive", metavar="VALUE", help="The value of the first label that means a click.")
    add(
        "--threshold", type=float, metavar="X", help="Count a first label of at least X as a click."
    )
    add(
        "--no-header",
        action="store_true",
        help="FILE is a CSV file with no header. Its columns are named c1, c2 and so on.",
    )
    add(
        "--separator",
        metavar="TEXT",
        help="The separator between CSV columns, such as ~ or '\\x01'.",
    )
    add(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="The decimal mark, a point or a comma, if the file is ambiguous.",
    )
    add("--encoding", default="utf-8", help="The encoding of text files (default: utf-8).")
    add(
        "--sql",
        metavar="QUERY",
        help="A query to use as data.sql. The config is inferred from its result.",
    )
    add_format(parser)


def _add_sweep_arguments(parser: Parser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--trials",
        type=int,
        metavar="N",
        help="Search N settings with Optuna (default: 20, if there is a range and no --time).",
    )
    add(
        "--time",
        metavar="DURATION",
        help="Search with Optuna, and start no trial after this long, such as 90m.",
    )


def _add_plan_arguments(parser: Parser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--rows",
        type=_parse_count,
        metavar="N",
        help="Estimate every stage for a log of this many rows, such as 100M or 4B.",
    )
    add(
        "--executors",
        type=_parse_count,
        metavar="N",
        help="Number of Spark executors (default: enough to preprocess in about an hour).",
    )
    add(
        "--executor-cores",
        type=_parse_count,
        metavar="N",
        help="Number of cores of each executor (default: spark.executor.cores, or 4).",
    )
    add(
        "--world-size",
        dest="ranks",
        type=_parse_count,
        metavar="N",
        help="Total number of GPUs, or of CPU ranks with train.device=cpu (default: enough to "
        "hold the tables).",
    )
    add(
        "--ranks-per-node",
        "--gpus-per-node",
        type=_parse_count,
        metavar="N",
        help="Number of GPUs or CPU ranks in each node (default: 8 GPUs, or as many CPU ranks as "
        "your run had).",
    )
    add(
        "--gpu-memory",
        dest="gpu_bytes",
        type=_parse_gigabytes,
        metavar="GB",
        help="Memory of each GPU, in gigabytes (default: 80).",
    )
    add(
        "--host-memory",
        dest="host_bytes",
        type=_parse_gigabytes,
        metavar="GB",
        help="Host memory of each node, in gigabytes (default: 1000).",
    )
    add(
        "--rows-per-second",
        type=_parse_count,
        metavar="N",
        help="Training speed of one GPU or CPU rank, in place of your run's.",
    )


def _add_retrain_arguments(parser: Parser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--date",
        required=True,
        type=_parse_date,
        metavar="YYYY-MM-DD[THH]",
        help="The day or the hour to train on, in UTC. It replaces {date} in data.train.",
    )
    add(
        "--stage",
        choices=["check", "preprocess", "train", "gate"],
        help="Run only this stage. By default all stages run, in this order.",
    )
    add(
        "--catch-up",
        action="store_true",
        help="First run the periods that were missed since the last run.",
    )
    add(
        "--force",
        action="store_true",
        help="Use this period even if it or a side table fails the checks, or it was rolled back.",
    )
    add(
        "--accept",
        action="store_true",
        help="Do what --force does, and make this period the baseline for checking later ones.",
    )
    add(
        "--next",
        action="store_true",
        help="Print the first unfinished stage, or `done`, and run nothing.",
    )
    add("--rebuild", action="store_true", help="Train from scratch, with new vocabularies.")


def _add_refresh_arguments(parser: Parser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--until",
        metavar="TIME",
        help="Count only rows before this time, and treat the log as complete up to it.",
    )
    add("--rebuild", action="store_true", help="Count the whole log again.")
    add("--force", action="store_true", help="Serve a side table even if it looks broken.")
    add(
        "--forget-snapshots",
        action="store_true",
        help="Join past rows to the side tables as they are now, after you have corrected one.",
    )


def _add_versions_arguments(parser: Parser) -> None:
    parser.add_argument("output", metavar="OUTPUT_DIR", help=_RETRAINING_FOLDER)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="Print JSON, which includes each day's measurements.")
    add("--prometheus", action="store_true", help="Print metrics in Prometheus's text format.")


def _add_copy_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("output", metavar="OUTPUT_DIR", help=MODEL_FOLDER)
    add("folder", metavar="FOLDER", help="The folder to write, which must not hold a model.")


def _add_rollback_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("output", metavar="OUTPUT_DIR", help=_RETRAINING_FOLDER)
    add(
        "--to",
        metavar="VERSION",
        help="A version that `xdeepfm versions` lists (default: the current version's parent).",
    )
    add(
        "--force",
        action="store_true",
        help="Roll back even if a side table has lost a column that the version reads.",
    )
    add_allow(parser)


def _parse_count(text: str) -> int:
    """Reads a whole number such as 2500, 2,500, 2.5k, 100M, 4B or 4e9."""
    factor = _COUNT_SUFFIXES.get(text[-1:].upper())
    with contextlib.suppress(ArithmeticError):
        count = Decimal((text[:-1] if factor else text).replace(",", "")) * (factor or 1)
        if 1 <= count <= 10**15 and count == int(count):
            return int(count)
    raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 8, 250k, 100M or 4B.")


def _parse_gigabytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text) * 1e9
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of gigabytes above 0.")


def _parse_date(text: str) -> str:
    try:
        return period_name(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


if __name__ == "__main__":
    sys.exit(main())
