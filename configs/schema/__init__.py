"""Every configuration key, with its type, default, limits and meaning."""

from dataclasses import dataclass
from typing import Any

from xdeepfm.configs.schema.data import (
    CATALOG_FORMAT,
    MAX_LOOKUPS,
    Aggregate,
    Data,
    Join,
    Source,
    Split,
)
from xdeepfm.configs.schema.features import (
    MAX_FIELDS,
    MAX_ROWS,
    MAX_SEQUENCE,
    MAX_TASKS,
    MAX_VECTOR,
    Dataset,
    Feature,
    Task,
)
from xdeepfm.configs.schema.gate import Checks, Gate
from xdeepfm.configs.schema.model import (
    ACTIVATIONS,
    Attention,
    Cin,
    Cross,
    Dnn,
    Experts,
    Fusion,
    Model,
    Quadratic,
    SelfAttention,
    Tower,
    Trees,
)
from xdeepfm.configs.schema.option import option
from xdeepfm.configs.schema.retrain import Retrain
from xdeepfm.configs.schema.train import (
    OPERATIONAL_TRAIN_KEYS,
    RANKING_METRICS,
    Checkpoints,
    DenseOptimizer,
    TableOptimizer,
    TableRates,
    Train,
)

__all__ = [
    "ACTIVATIONS",
    "CATALOG_FORMAT",
    "MAX_FIELDS",
    "MAX_LOOKUPS",
    "MAX_ROWS",
    "MAX_SEQUENCE",
    "MAX_TASKS",
    "MAX_VECTOR",
    "OPERATIONAL_TRAIN_KEYS",
    "RANKING_METRICS",
    "Aggregate",
    "Attention",
    "Checkpoints",
    "Checks",
    "Cin",
    "Config",
    "Cross",
    "Data",
    "Dataset",
    "DenseOptimizer",
    "Dnn",
    "Experts",
    "Export",
    "Feature",
    "Fusion",
    "Gate",
    "Join",
    "Mlflow",
    "Model",
    "Quadratic",
    "Report",
    "Retrain",
    "SelfAttention",
    "Source",
    "Spark",
    "Split",
    "TableOptimizer",
    "TableRates",
    "Task",
    "Tower",
    "Train",
    "Trees",
    "option",
]


@dataclass
class Report:
    slices: list[str] | None = option(
        None,
        "The features to slice the metrics by. If null, they are the first three features that "
        "have up to 20 values.",
    )


@dataclass
class Export:
    tables: str = option(
        "float32",
        "The type in which the bundle stores its tables. The export measures how much accuracy a "
        "smaller type loses.",
        choices=("float32", "float16", "int8"),
    )


@dataclass
class Mlflow:
    uri: str | None = option(
        None,
        "The address of the MLflow server that runs are logged to. If null, nothing is logged.",
    )
    experiment: str = option(
        "xdeepfm", "The name of the MLflow experiment. It is created if it does not exist."
    )


@dataclass
class Spark:
    master: str | None = option(
        None,
        "The Spark master. If null, it is spark-submit's master or else `local[*]`, and small "
        "files are processed without Spark.",
    )
    conf: dict[str, str] = option({}, "Spark properties, by name.")


@dataclass
class Config:
    output: str = option("runs/xdeepfm", "The run's folder, as a path or any fsspec URL.")
    seed: int = option(
        0,
        "The seed for the initial weights, the order of the rows and dropout.",
        least=0,
        below=2**31,
    )
    overwrite: bool = option(
        False, "Whether results that were made with other settings or files are replaced."
    )
    data: Data = option(Data())
    features: dict[str, Feature] = option({})
    tasks: dict[str, Task] = option({})
    blend: dict[str, float] = option(
        {},
        "The weight of each task's prediction in the score that rows are ranked by. The main "
        "task's name is `probability`. If empty, rows are ranked by that alone.",
    )
    dataset: Dataset = option(Dataset())
    model: Model = option(Model())
    train: Train = option(Train())
    retrain: Retrain = option(Retrain())
    report: Report = option(Report())
    export: Export = option(Export())
    mlflow: Mlflow = option(Mlflow())
    spark: Spark = option(Spark())
    storage: dict[str, Any] = option(
        {}, "The fsspec options for each protocol, as in `{s3: {endpoint_url: ...}}`."
    )

    sweep: list[Any] = option(
        [],
        "What `xdeepfm sweep` varies, as `dotted.key: [values]` or `dotted.key: LOW..HIGH` pairs, "
        "or a list of such grids.",
    )

    def __post_init__(self) -> None:
        # This is not a config key. It maps each key that the user did not set to the default that
        # the loader gave it, so that a resumed run can take the stored value instead.
        self.unset: dict[tuple[str, ...], Any] = {}

    @property
    def widths(self) -> dict[str, int]:
        """The `dim` of each feature that sets one."""
        return {name: feature.dim for name, feature in self.features.items() if feature.dim}

    @property
    def dataset_url(self) -> str:
        return self.dataset.url or f"{self.output.rstrip('/')}/dataset"
