"""The `xdeepfm` command: its arguments and help texts. commands.py has what each command does."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.periods import period_name
from xdeepfm.jobs import commands
from xdeepfm.jobs.console import (
    add_config_arguments,
    exit_status,
    show_progress,
    sigterm_as_interrupt,
)

Parser = argparse.ArgumentParser
_STAGES = {
    "run": "Preprocess, train, evaluate and export. Finished stages are not run again.",
    "preprocess": "Turn raw logs into vocabularies and Parquet shards.",
    "train": "Start or resume training on train.nproc ranks, and evaluate the best checkpoint.",
    "evaluate": "Write the best checkpoint's metrics to OUTPUT/metrics.json.",
    "export": "Write the best checkpoint as a bundle that scores raw rows, and write report.html.",
}
_MODEL_FOLDER = "The output folder of a run or of retraining, or a bundle."
_RUN_FOLDER = "The output folder of a run or of retraining."
_RETRAINING_FOLDER = "The output folder of retraining, which is the config's `output`."


def main(argv: Sequence[str] | None = None) -> int:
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
        commands.predict,
        _add_predict_arguments,
        "Score raw rows, and write one result row for each input row, in order.",
    )
    add(
        "compare",
        commands.compare,
        _add_compare_arguments,
        "Measure one or more models on labelled raw rows.",
    )
    add(
        "serve",
        commands.serve,
        _add_serve_arguments,
        "Answer POST /score and POST /rank with the current model.",
    )
    add(
        "onnx",
        commands.onnx,
        _add_onnx_arguments,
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
        "Show how the tables would be sharded on a GPU cluster. This needs no GPU.",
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
        add_config_arguments,
        "Train a grid, as in model.dim=8,16 seed=0,1,2, and export the best run.",
    )
    return parser


def _add_predict_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("output", metavar="OUTPUT_DIR", help=_MODEL_FOLDER)
    add(
        "input",
        metavar="INPUT",
        help="The file, folder, glob or table to score. It needs no labels.",
    )
    add("result", metavar="RESULT", help="The .csv or .parquet file to write.")
    add("--spark", action="store_true", help="Score with Spark. RESULT is then a folder of files.")
    _add_input_options(parser)
    _add_allow(parser)


def _add_compare_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="The file, folder, glob or table of labelled rows.")
    add(
        "outputs",
        nargs="+",
        metavar="OUTPUT_DIR",
        help="A run's output folder, a version's folder or a bundle. The first is the baseline.",
    )
    add(
        "--versions",
        nargs="*",
        metavar="VERSION",
        help="Compare these versions of one OUTPUT_DIR, or all of its versions if none is named.",
    )
    add("--slices", nargs="*", metavar="NAME", help="Features or columns to slice the metrics by.")
    add("--group", metavar="COLUMN", help="Use this column instead of the models' data.group.")
    add(
        "--top-k",
        type=int,
        default=10,
        metavar="K",
        help="Number of top positions that NDCG and the hit rate count (default: 10).",
    )
    add("--json", metavar="FILE", help="Also write the result to this JSON file.")
    _add_input_options(parser)
    _add_allow(parser)


def _add_serve_arguments(parser: Parser) -> None:
    parser.epilog = "If XDEEPFM_TOKEN is set, requests must send it as a bearer token."
    add = parser.add_argument
    add("output", metavar="OUTPUT_DIR", help=_RUN_FOLDER)
    add("--host", default="127.0.0.1", help="Address to listen on (default: 127.0.0.1).")
    add(
        "--port",
        type=int,
        default=8080,
        help="Port to listen on, or 0 for any free port (default: 8080).",
    )
    add(
        "--threads",
        type=int,
        metavar="N",
        help="Number of scoring threads (default: one for each core, up to 4).",
    )
    add(
        "--max-requests",
        type=int,
        default=32,
        metavar="N",
        help="Maximum number of requests in flight; more get status 503 (default: 32).",
    )
    add(
        "--max-body",
        type=float,
        default=8,
        metavar="MB",
        help="Maximum size of a request's body, in megabytes (default: 8).",
    )
    add(
        "--poll",
        type=float,
        metavar="SECONDS",
        help="Seconds between checks for a new model (default: 1, or 10 in an object store).",
    )
    add(
        "--wait",
        action="store_true",
        help="Start even if there is no model yet, and become ready once there is one.",
    )
    _add_allow(parser)


def _add_onnx_arguments(parser: Parser) -> None:
    parser.add_argument("output", metavar="OUTPUT_DIR", help=_MODEL_FOLDER)
    parser.add_argument("file", metavar="FILE", help="The .onnx file to write.")
    _add_allow(parser)


def _add_embeddings_arguments(parser: Parser) -> None:
    parser.add_argument("output", metavar="OUTPUT_DIR", help=_RUN_FOLDER)
    parser.add_argument("feature", metavar="FEATURE", help="A feature that has a vocabulary.")
    parser.add_argument("file", metavar="FILE", help="The .parquet file to write.")


def _add_init_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="The file, folder, glob or table of raw rows.")
    add("--label", required=True, metavar="COLUMN", help="The column to predict.")
    add("--positive", metavar="VALUE", help="The label value that means a click.")
    add("--threshold", type=float, metavar="X", help="Count a label of at least X as a click.")
    add(
        "--no-header",
        action="store_true",
        help="The CSV file has no header. Its columns are named c1, c2 and so on.",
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
    add("--encoding", default="utf-8", help="The encoding of a text file (default: utf-8).")
    add(
        "--sql",
        metavar="QUERY",
        help="A query to use as data.sql. The config is inferred from its result.",
    )
    _add_format(parser)


def _add_plan_arguments(parser: Parser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--world-size", type=int, required=True, metavar="N", help="Total number of GPUs.")
    add(
        "--gpus-per-node",
        type=int,
        default=8,
        metavar="N",
        help="Number of GPUs in each node (default: 8).",
    )
    add(
        "--gpu-memory",
        type=float,
        default=80,
        metavar="GB",
        help="Memory of each GPU, in gigabytes (default: 80).",
    )
    add(
        "--host-memory",
        type=float,
        default=1000,
        metavar="GB",
        help="Host memory of each node, in gigabytes (default: 1000).",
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
    add("output", metavar="OUTPUT_DIR", help=_MODEL_FOLDER)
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
    _add_allow(parser)


def _add_input_options(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--sql",
        action=argparse.BooleanOptionalAction,
        help="Run data.sql over INPUT, with Spark. By default it runs if INPUT lacks its outputs.",
    )
    add("--date", metavar="YYYY-MM-DD[THH]", help="The period that replaces {date} in data.sql.")
    add(
        "--max-rejected",
        type=float,
        metavar="SHARE",
        help="Maximum share of rows that may be unreadable (default: the run's data.max_rejected).",
    )
    _add_format(parser)


def _add_format(parser: Parser) -> None:
    parser.add_argument(
        "--format", help="The input's format, as in data.format, if its name does not show it."
    )


def _add_allow(parser: Parser) -> None:
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="MODULE:CLASS",
        help="Allow this class of your own model to be imported. The option can be repeated.",
    )


def _parse_date(text: str) -> str:
    try:
        return period_name(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


if __name__ == "__main__":
    sys.exit(main())
