"""The entries that xdeepfm owns in each kind of folder. Nothing else is ever replaced or removed.

A new kind of output file must be named here. storage/ownership.py explains the placeholders, the
markers and the signatures, and docs/architecture.md says what each file holds.
"""

from xdeepfm.configs.models import MODELS
from xdeepfm.pipelines.storage.ownership import (
    MarkedFolder,
    OwnedPaths,
    name_pattern,
    with_generations,
)

STAGED_NAME, LOOKUPS_NAME, TRIAL_ROWS_NAME = "staged", "lookups", "trial-rows"
# Regular expressions for the folders whose names are generated.
DATE = name_pattern("{date}")
BUILD_NAME = name_pattern("{hex16}")
VERSION_NAME = name_pattern("{date}-{hex6}")
TRIAL_NAME = name_pattern("{any}-{hex6}")


def _manifest(kind: str) -> OwnedPaths:
    """A manifest that was truncated or zeroed before its `kind` is still ours, to be repaired."""
    truncated = r'\A(\{\s*("k?i?n?d?"?:?\s*("[a-z-]*)?)?)?(\x00|\Z)'
    return OwnedPaths("manifest.json", signature=rf'"kind":\s*"{kind}"|{truncated}')


def _page(name: str, section: str) -> OwnedPaths:
    signature = rf"""\A\s*<!doctype html>.*default-src 'none'.*id="{section}\""""
    return OwnedPaths(name, signature=signature)


def _with_marker(folder: MarkedFolder) -> OwnedPaths:
    """Returns a folder's paths and its marker, for when nothing of the folder is to remain."""
    return OwnedPaths(folder.paths, folder.marker)


_REJECTS = OwnedPaths("rejects/part-{n}-{n}.jsonl", "rejects/source-{n}-part-{n}-{n}.jsonl")
# Any of these jobs may have used an output folder before.
_OUTPUT_LOCKS = OwnedPaths(".lock/{train,retrain,current,sweep}/{hex}")
# Users copy config.yaml and metrics.json to other folders, so those do not identify an output.
_IDENTIFY_AN_OUTPUT = (".lock/*", "*/manifest.json", "report.html")

# The rows of a table, a DataFrame or a query.
STAGED_ROWS = OwnedPaths(_manifest("staged"), "part-{n}.parquet", _REJECTS)
STAGED_SETS = OwnedPaths(
    STAGED_ROWS.under("{train,valid,test}"),
    STAGED_ROWS.under("refresh-{n}"),
    STAGED_ROWS.under("{date}"),
    STAGED_ROWS.under("{date}-{hex16}"),  # some of a period's rows
)

# Joins and aggregates.
LOOKUP_PARTS = OwnedPaths("{hex32}.arrow")
ADDED_COLUMNS = OwnedPaths("{n}-{n}.arrow")
SIDE_REJECTS = _REJECTS
LOOKUPS = MarkedFolder(
    "lookups",
    OwnedPaths(
        _manifest("lookups"),
        _manifest("lookups").under("draft"),
        LOOKUP_PARTS.under("parts"),
        ADDED_COLUMNS.under("added"),
        SIDE_REJECTS.under("join-{hex16}"),
        STAGED_SETS.under(STAGED_NAME),
        ".lock/lookups/{hex}",
    ),
    recognised_by=("manifest.json",),
    may_hold=(".*",),
)

# Datasets.
SHARDS = OwnedPaths("{train,valid,test}/part-{n}.parquet")
VECTORS = OwnedPaths("vectors/{n}-{n}.parquet")
SCRATCH = OwnedPaths("scratch/{rows,places,entries,values,offered}-{n}.zst")  # during a build
TRIAL_ROWS = OwnedPaths("{hex16}.arrow.gz")
BUILD = OwnedPaths(
    SHARDS,
    SCRATCH,
    "vocabulary/{part,changes}-{n}.parquet",
    VECTORS,
    "free/part-{n}.parquet",
    "replay/part-{n}.parquet",
    "groups/train.parquet",
    "groups/{date}.parquet",
    "seconds.json",
    _REJECTS,
    _manifest("forest").under("trees-{hex16}"),
    LOOKUPS.paths.under(LOOKUPS_NAME),
    TRIAL_ROWS.under(TRIAL_ROWS_NAME),
)
DATASET = MarkedFolder(
    "dataset",
    OwnedPaths(
        _manifest("dataset"),
        BUILD.under("{hex16}"),
        _manifest("dataset").under("{hex16}"),  # a sweep keeps whole datasets in these folders
        STAGED_SETS.under(STAGED_NAME),
    ),
    may_hold=(".*", "logs", "generated"),
)
GENERATED = MarkedFolder(
    "generated-log",
    OwnedPaths("generated/{train,valid,test}.csv", signature='"true_probability"\n'),
)

# Training runs.
CHECKPOINT = OwnedPaths(
    "manifest.json", ".metadata", ".metadata.tmp", "__{n}_{n}.distcp", "changes.arrow"
)
CHECKPOINTS = with_generations(CHECKPOINT.under("step-{n9}"))
CURVE_FILES = OwnedPaths("events.out.tfevents.{n12}")
CURVES = with_generations(CURVE_FILES)
BUNDLE = OwnedPaths(
    _manifest("bundle"),
    with_generations(OwnedPaths("{network,tables,vocabulary,changes}.safetensors")),
)
REPORT = _page("report.html", section="result")
RUN = MarkedFolder(
    "run",
    OwnedPaths(
        OwnedPaths("config.yaml", signature=r"\Aoutput: .*\nseed: \d+\noverwrite: .*\nretrain:"),
        OwnedPaths("metrics.json", signature=r'\A\{\s*"valid":.*"normalized_entropy":'),
        OwnedPaths("training.json", signature=r'\A\{\s*"ranks":.*"steps_per_epoch":'),
        OwnedPaths("export.json", signature=r'\A\{\s*"writing_seconds":'),
        REPORT,
        CHECKPOINTS.under("checkpoints"),
        BUNDLE.under("model"),
        TRIAL_ROWS.under(TRIAL_ROWS_NAME),
        CURVES.under("tensorboard"),
        "profile/rank-{n}.json",
        _OUTPUT_LOCKS,
    ),
    recognised_by=_IDENTIFY_AN_OUTPUT,
)
# A model that starts from another, such as FNN from FM, trains that one in a subfolder.
PRETRAINING = OwnedPaths(
    *(_with_marker(RUN).under(spec.pretrained_by) for spec in MODELS.values() if spec.pretrained_by)
)

# Retraining.
_VERSION_DATASET = OwnedPaths(_with_marker(DATASET), ".lock/{build,read}/{hex}").under("dataset")
# A candidate no longer needs these once the gate has refused it.
TRAINING_STATE = OwnedPaths(CHECKPOINTS.under("checkpoints"), PRETRAINING, _VERSION_DATASET)
VERSION_MANIFEST = _manifest("version")
VERSION = OwnedPaths(
    VERSION_MANIFEST,
    _with_marker(RUN),
    TRAINING_STATE,
    OwnedPaths("gate.json", signature=r'\A\{\s*"candidate":'),
    "logs/torchrun.log",
    "logs/train-rank{n}.log",
)
DAY_SAMPLES = OwnedPaths("samples.parquet")
LISTINGS = OwnedPaths(_manifest("listing"), "part-{n}.parquet").under("{hex16}")
DAY = OwnedPaths(_manifest("day"), LISTINGS.under("listings"), DAY_SAMPLES)
DAY_LOGS = OwnedPaths("{date}-{retrain,check,preprocess,train,gate}.log")
REGISTRY = MarkedFolder(
    "registry",
    OwnedPaths(
        VERSION.under("versions/{date}-{hex6}"),
        DAY.under("days/{date}"),
        _manifest("pointer").under("current"),
        _manifest("last-run").under("last_run"),
        STAGED_SETS.under(STAGED_NAME),
        REPORT,
        _OUTPUT_LOCKS,
    ),
    recognised_by=_IDENTIFY_AN_OUTPUT,
)
# These are not among the registry's paths. If someone else has one, retraining goes on without it.
STATUS = OwnedPaths(
    _page("status.html", section="current"),
    OwnedPaths("{metrics,lookups}.prom", signature=r"\A# HELP xdeepfm_"),
)

# Sweeps.
SWEEP = MarkedFolder(
    "sweep",
    OwnedPaths(
        OwnedPaths("results.csv", signature="runs,valid_auc,valid_auc_sd"),
        OwnedPaths("results.md", signature=r"\| +runs +\| +valid auc"),
        OwnedPaths("trials.json", signature='"searches"'),
        OwnedPaths("{results,factors}.png", signature="Matplotlib"),
        _with_marker(RUN).under("runs/{any}-{hex6}"),
        _OUTPUT_LOCKS,
    ),
    recognised_by=_IDENTIFY_AN_OUTPUT,
)

# Feature selection. Its two runs, `all` and `trial`, are marked folders of their own.
SELECTION_NAME = "select"
SELECTION = MarkedFolder(
    "selection",
    OwnedPaths("trials/{hex16}.json", ".lock/select/{hex}"),
    may_hold=(".*", "logs"),
)

# Scores that Spark writes.
_SCORES = OwnedPaths("_SUCCESS", "scores-{n}.{csv,parquet}")
SPARK_RESULT = OwnedPaths(_SCORES, _SCORES.under("_next"))
