"""Every file that the product writes, by folder. Nothing else is ever replaced or removed."""

from xdeepfm.configs.models import MODELS
from xdeepfm.pipelines.storage.ownership import ANY_CONTENT, Claim, Layout, with_generations


def _files(pattern: str) -> Layout:
    return Layout({pattern: ANY_CONTENT})


def _manifest(kind: str) -> Layout:
    """One that was cut short or zeroed before its kind is still ours, so that it can be mended."""
    cut_short = r'\A(\{\s*("k?i?n?d?"?:?\s*("[a-z-]*)?)?)?(\x00|\Z)'
    return Layout({r"manifest\.json": rf'"kind":\s*"{kind}"|{cut_short}'})


def _locks(names: str) -> Layout:
    return Layout(folders={r"\.lock": Layout(folders={names: _files(r"[0-9a-f]+")})})


_PROOF = r"\.lock/.*|.*/manifest\.json|report\.html"
_OUTPUT_LOCKS = _locks("train|retrain|current|sweep")  # any of these may have used an output folder
_PARTS = _files(r"part-\d+\.parquet")
SHARDS = Layout(folders={"train|valid|test": _PARTS})
_REJECTS = _files(r"(source-\d+-)?part-\d+-\d+\.jsonl")
STAGED_NAME = "staged"
STAGED_ROWS = _PARTS | _manifest("staged") | Layout(folders={"rejects": _REJECTS})
STAGED_SETS = Layout(folders={r"train|valid|test|refresh-\d+|\d{4}-\d\d-\d\d": STAGED_ROWS})
_STAGED = Layout(folders={STAGED_NAME: STAGED_SETS})
LOOKUPS_NAME = "lookups"
LOOKUP_PARTS = _files(r"[0-9a-f]{32}\.arrow")
ADDED_COLUMNS = _files(r"\d+-\d+\.arrow")
SIDE_REJECTS = Layout(folders={"rejects": _REJECTS})
LOOKUPS = Claim(
    "lookups",
    _manifest("lookups")
    | _STAGED
    | _locks("lookups")
    | Layout(
        folders={
            "draft": _manifest("lookups"),
            "parts": LOOKUP_PARTS,
            "added": ADDED_COLUMNS,
            r"join-[0-9a-f]{16}": SIDE_REJECTS,
        }
    ),
    proof=r"manifest\.json",
    neighbours=r"\..*",
)
TRIAL_ROWS_NAME = "trial-rows"
TRIAL_ROWS = _files(r"[0-9a-f]{16}\.arrow\.gz")
BUILD = SHARDS | Layout(
    files={r"seconds\.json": ANY_CONTENT},
    folders={
        "vocabulary": _PARTS,
        "vectors": _files(r"\d+-\d+\.parquet"),
        "free": _PARTS,
        "groups": _files(r"(train|\d{4}-\d\d-\d\d)\.parquet"),
        "rejects": _REJECTS,
        LOOKUPS_NAME: LOOKUPS.layout,
        TRIAL_ROWS_NAME: TRIAL_ROWS,
        r"trees-[0-9a-f]{16}": _manifest("forest"),
    },
)
BUILD_NAME = r"[0-9a-f]{16}"
DATASET = Claim(
    "dataset",
    # A sweep keeps whole datasets where a run keeps its builds.
    _manifest("dataset") | _STAGED | Layout(folders={BUILD_NAME: BUILD | _manifest("dataset")}),
    proof=".*",
    neighbours=r"\..*|logs|generated",
)

CHECKPOINT = _files(r"manifest\.json|\.metadata(\.tmp)?|__\d+_\d+\.distcp")
CHECKPOINTS = with_generations(Layout(folders={r"step-\d{9,}": CHECKPOINT}))
CURVE_FILES = _files(r"events\.out\.tfevents\.\d{12}")
CURVES = with_generations(CURVE_FILES)
BUNDLE = _manifest("bundle") | with_generations(_files(r"(network|tables|vocabulary)\.safetensors"))
REPORT = Layout({r"report\.html": r"\A\s*<!doctype html>.*default-src 'none'.*id=\"result\""})
RUN = Claim(
    "run",
    REPORT
    | _OUTPUT_LOCKS
    | Layout(
        files={
            r"config\.yaml": r"\Aoutput: .*\nseed: \d+\noverwrite: .*\nretrain:",
            r"metrics\.json": r'\A\{\s*"valid":.*"normalized_entropy":',
            r"training\.json": r'\A\{\s*"ranks":.*"steps_per_epoch":',
        },
        folders={
            "checkpoints": CHECKPOINTS,
            "model": BUNDLE,
            TRIAL_ROWS_NAME: TRIAL_ROWS,
            "tensorboard": CURVES,
            "profile": _files(r"rank-\d+\.json"),
        },
    ),
    proof=_PROOF,
)
GENERATED = Claim(
    "generated-log",
    Layout(folders={"generated": Layout({r"(train|valid|test)\.csv": '"true_probability"\n'})}),
    proof=".*",
)

# Whole folders, with their markers and locks, for when nothing of them is to be left.
_WHOLE_RUN = RUN.layout | _files(RUN.marker)
PRETRAINING = Layout(
    folders={spec.pretrained_by: _WHOLE_RUN for spec in MODELS.values() if spec.pretrained_by}
)
WHOLE_DATASET = DATASET.layout | _files(DATASET.marker) | _locks("build|read")
# What a candidate no longer needs once the gate has refused it.
TRAINING_STATE = PRETRAINING | Layout(
    folders={"checkpoints": CHECKPOINTS, "dataset": WHOLE_DATASET}
)
DATE = r"\d{4}-\d\d-\d\d"
DAY_SAMPLES = _files(r"samples\.parquet")
DAY = _manifest("day") | DAY_SAMPLES
DAY_LOGS = _files(rf"{DATE}-(retrain|check|preprocess|train|gate)\.log")
VERSION_NAME = rf"{DATE}-[0-9a-f]{{6}}"
VERSION = (
    _WHOLE_RUN
    | PRETRAINING
    | _manifest("version")
    | Layout(
        files={r"gate\.json": r'\A\{\s*"candidate":'},
        folders={
            "dataset": WHOLE_DATASET,
            "logs": _files(r"(torchrun|train-rank\d+)\.log"),
        },
    )
)
# No part of the claim: where these names are someone else's, retraining goes on without them.
STATUS = Layout(
    {
        r"status\.html": r"\A\s*<!doctype html>.*default-src 'none'.*id=\"current\"",
        r"metrics\.prom": r"\A# HELP xdeepfm_",
    }
)
REGISTRY = Claim(
    "registry",
    REPORT
    | _STAGED
    | _OUTPUT_LOCKS
    | Layout(
        folders={
            "versions": Layout(folders={VERSION_NAME: VERSION}),
            "current": _manifest("pointer"),
            "days": Layout(folders={DATE: DAY}),
            "last_run": _manifest("last-run"),
        },
    ),
    proof=_PROOF,
)

TRIAL_NAME = r".*-[0-9a-f]{6}"
SWEEP = Claim(
    "sweep",
    _OUTPUT_LOCKS
    | Layout(
        files={
            r"results\.csv": r"runs,valid_auc,valid_auc_sd",
            r"results\.md": r"\| runs +\| valid auc",
            r"(results|factors)\.png": r"Matplotlib",
        },
        folders={"runs": Layout(folders={TRIAL_NAME: _WHOLE_RUN})},
    ),
    proof=_PROOF,
)

_SCORES = _files(r"_SUCCESS|scores-\d+\.(csv|parquet)")
SPARK_RESULT = _SCORES | Layout(folders={"_next": _SCORES})
