"""The `xdeepfm` command. A command's module is imported only when it runs."""

import argparse
import datetime
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from xdeepfm.jobs.arguments import add_config
from xdeepfm.jobs.console import exit_status, show_progress, sigterm_as_interrupt

_STAGES = {
    "run": "Preprocess, train, evaluate and export. Finished stages are not run again.",
    "preprocess": "Turn raw logs into vocabularies and Parquet shards, with Spark.",
    "train": "Train on train.nproc ranks, or continue to, and evaluate the best checkpoint.",
    "evaluate": "Write the best checkpoint's metrics to OUTPUT/metrics.json.",
    "export": "Write the best checkpoint as a bundle that scores raw rows, and report.html.",
}
# spark-submit puts jobs/ on the path, where a file would hide a library of its name.
_MODULES = {"onnx": "to_onnx"}


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date like 2026-03-31") from None


def _add_serving(serve: argparse.ArgumentParser) -> None:
    serve.epilog = "If XDEEPFM_TOKEN is set, requests need it as a bearer token."
    serve.add_argument("output", metavar="OUTPUT_DIR", help="a run's or retraining's output")
    serve.add_argument("--host", default="127.0.0.1", help="to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, default=8080, help="0 takes a free one (default: 8080)")
    serve.add_argument(
        "--threads", type=int, metavar="N", help="that score (default: the cores, up to 4)"
    )
    serve.add_argument(
        "--max-requests",
        type=int,
        default=32,
        metavar="N",
        help="in flight; one more gets status 503 (default: 32)",
    )
    serve.add_argument(
        "--max-body", type=float, default=8, metavar="MB", help="of a request (default: 8)"
    )
    serve.add_argument(
        "--poll",
        type=float,
        metavar="SECONDS",
        help="between looks for a new model (default: 1, or 10 in an object store)",
    )
    serve.add_argument(
        "--wait", action="store_true", help="start with no model, and be ready once there is one"
    )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xdeepfm",
        description="Train click and ranking models. Try `xdeepfm run demo`.",
        epilog=(
            "Exit status: 0 done, 2 bad configuration or input, 3 a day, a model or a side table "
            "was refused, 1 anything else."
        ),
    )
    parser.add_argument("--version", action="version", version=f"xdeepfm {version('xdeepfm')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    for name, summary in _STAGES.items():
        add_config(command(name, summary))
    commands.choices["export"].add_argument(
        "--force", action="store_true", help="replace the model even if a side table looks broken"
    )

    predict = command("predict", "Score raw rows: one result row for each input row, in order.")
    predict.add_argument("output", metavar="OUTPUT_DIR", help="a run's output folder, or a bundle")
    predict.add_argument(
        "input", metavar="INPUT", help="a file, folder, glob or table; labels are optional"
    )
    predict.add_argument("result", metavar="RESULT", help="the .csv or .parquet file to write")
    predict.add_argument(
        "--spark", action="store_true", help="score with Spark; RESULT is then a folder of files"
    )

    compare = command("compare", "Measure one or more models on labelled raw rows.")
    compare.add_argument("input", metavar="INPUT", help="a file, folder, glob or table")
    compare.add_argument(
        "outputs",
        nargs="+",
        metavar="OUTPUT_DIR",
        help="a run's output folder, a version's or a bundle; the first is the baseline",
    )
    compare.add_argument(
        "--versions", nargs="*", metavar="VERSION", help="of one OUTPUT_DIR; all, if none is named"
    )
    compare.add_argument(
        "--slices", nargs="*", metavar="NAME", help="features or columns to slice the metrics by"
    )
    compare.add_argument("--group", metavar="COLUMN", help="in place of the models' data.group")
    compare.add_argument(
        "--top-k", type=int, default=10, metavar="K", help="for NDCG and the hit rate (default: 10)"
    )
    compare.add_argument("--json", metavar="FILE", help="also write the result here")
    for each in (predict, compare):
        each.add_argument(
            "--sql",
            action=argparse.BooleanOptionalAction,
            help="run data.sql over INPUT, with Spark (default: if INPUT lacks its outputs)",
        )
        each.add_argument("--date", metavar="YYYY-MM-DD", help="fills in {date} in data.sql")
        each.add_argument(
            "--max-rejected",
            type=float,
            metavar="SHARE",
            help="of rows that may be unreadable (default: the run's data.max_rejected)",
        )

    serve = command("serve", "Answer POST /score and POST /rank with the current model.")
    _add_serving(serve)

    onnx = command("onnx", "Write a model's tables and towers as an ONNX graph.")
    onnx.add_argument("output", metavar="OUTPUT_DIR", help="a run's output folder, or a bundle")
    onnx.add_argument("file", metavar="FILE", help="the .onnx file to write")

    embeddings = command("embeddings", "Write a feature's trained embeddings, with their ids.")
    embeddings.add_argument("output", metavar="OUTPUT_DIR", help="a run's or retraining's output")
    embeddings.add_argument("feature", metavar="FEATURE", help="one that has a vocabulary")
    embeddings.add_argument("file", metavar="FILE", help="the .parquet file to write")

    init = command("init", "Print a ready config, inferred from a sample of a file.")
    init.add_argument("file", metavar="FILE", help="a file, folder, glob or table of raw rows")
    init.add_argument("--label", required=True, metavar="COLUMN", help="the column to predict")
    init.add_argument("--positive", metavar="VALUE", help="the label's value for a click")
    init.add_argument(
        "--threshold", type=float, metavar="X", help="a label of at least X is a click"
    )
    init.add_argument("--no-header", action="store_true", help="name a CSV's columns c1, c2, ...")
    init.add_argument(
        "--separator", metavar="TEXT", help="between a CSV's columns, such as ~ or '\\x01'"
    )
    init.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , if the file leaves it open"
    )
    init.add_argument("--encoding", default="utf-8", help="of a text file (default: utf-8)")

    init.add_argument("--sql", metavar="QUERY", help="the config's data.sql; its result is sampled")
    for each in (init, predict, compare):
        each.add_argument("--format", help="as data.format, where the input's name leaves it open")

    plan = command(
        "plan", "Show how tables would be sharded on a cluster of GPUs. It needs no GPU."
    )
    add_config(plan)
    plan.add_argument("--world-size", type=int, required=True, metavar="N", help="GPUs in all")
    plan.add_argument("--gpus-per-node", type=int, default=8, metavar="N", help="(default: 8)")
    plan.add_argument(
        "--gpu-memory", type=float, default=80, metavar="GB", help="of each GPU (default: 80)"
    )
    plan.add_argument(
        "--host-memory", type=float, default=1000, metavar="GB", help="of each node (default: 1000)"
    )

    retrain = command(
        "retrain", "Train on a day's data, and promote the model if it passes the gate."
    )
    add_config(retrain)
    retrain.add_argument(
        "--date", required=True, type=_date, metavar="YYYY-MM-DD", help="fills {date} in data.train"
    )
    retrain.add_argument(
        "--stage",
        choices=["check", "preprocess", "train", "gate"],
        help="run one stage; by default all, in this order",
    )
    retrain.add_argument(
        "--catch-up", action="store_true", help="first run the days since the last one run"
    )
    retrain.add_argument(
        "--force",
        action="store_true",
        help="take this day even if it or a side table fails the checks, or it was rolled back",
    )
    retrain.add_argument(
        "--accept", action="store_true", help="as --force, and compare later days with this one"
    )
    retrain.add_argument(
        "--next", action="store_true", help="only print the first unfinished stage, or `done`"
    )
    retrain.add_argument("--rebuild", action="store_true", help="start cold, with new vocabularies")

    refresh = command(
        "refresh", "Bring the joins' and aggregates' lookups up to date, with no training."
    )
    add_config(refresh)
    refresh.add_argument(
        "--until", metavar="TIME", help="count only earlier rows; the log is complete up to then"
    )
    refresh.add_argument("--rebuild", action="store_true", help="count the whole log again")
    refresh.add_argument(
        "--force", action="store_true", help="serve a side table even if it looks broken"
    )
    refresh.add_argument(
        "--forget-snapshots",
        action="store_true",
        help="give past rows the side tables as they are now, after you have corrected one",
    )

    versions = command("versions", "List the promoted models, and the days that were refused.")
    forms = versions.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print them with each day's measures")
    forms.add_argument("--prometheus", action="store_true", help="print metrics as Prometheus text")
    rollback = command(
        "rollback", "Make the current version's parent, or another version, current."
    )
    for each in (versions, rollback):
        each.add_argument("output", metavar="OUTPUT_DIR", help="the config's `output`")
    rollback.add_argument("--to", metavar="VERSION", help="a name that `xdeepfm versions` shows")
    rollback.add_argument(
        "--force", action="store_true", help="even if a side table has lost one of its columns"
    )
    for each in (predict, compare, serve, onnx, rollback):
        each.add_argument(
            "--allow",
            action="append",
            default=[],
            metavar="MODULE:CLASS",
            help="your own model's class, which may then be imported",
        )

    add_config(
        command(
            "sweep",
            "Train a grid, as in model.dim=8,16 seed=0,1,2, and rank it by validation score.",
        )
    )
    return parser


def dispatch(arguments: argparse.Namespace) -> None:
    name = arguments.command
    if name in _STAGES:
        importlib.import_module("xdeepfm.jobs.stages").run(arguments)
    else:
        importlib.import_module(f"xdeepfm.jobs.{_MODULES.get(name, name)}").run(arguments)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:  # argparse ends a list of overrides at the first flag
        if "overrides" not in arguments or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    show_progress()
    with sigterm_as_interrupt():
        return exit_status(lambda: dispatch(arguments))


if __name__ == "__main__":
    sys.exit(main())
