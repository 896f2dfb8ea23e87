"""Every configuration key, with its type, default, limits and meaning."""

from dataclasses import dataclass
from typing import Any

from xdeepfm.configs.schema.data import (
    CATALOG_FORMAT,
    MAX_FIELDS,
    MAX_ROWS,
    MAX_SEQUENCE,
    MAX_VECTOR,
    Data,
    Dataset,
    Feature,
    Split,
)
from xdeepfm.configs.schema.lookups import MAX_LOOKUPS, Aggregate, Join
from xdeepfm.configs.schema.model import (
    ACTIVATIONS,
    Attention,
    Cin,
    Cross,
    Dnn,
    Experts,
    Fusion,
    Model,
    SelfAttention,
    Tower,
    Trees,
)
from xdeepfm.configs.schema.option import option
from xdeepfm.configs.schema.retrain import Checks, Gate, Retrain
from xdeepfm.configs.schema.tasks import MAX_TASKS, Task
from xdeepfm.configs.schema.train import (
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
    "Report",
    "Retrain",
    "SelfAttention",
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
        "Features to slice the metrics by. Null is the first three with up to 20 values.",
    )


@dataclass
class Export:
    tables: str = option(
        "float32",
        "How the bundle stores its tables. The export measures what a smaller type costs.",
        choices=("float32", "float16", "int8"),
    )


@dataclass
class Mlflow:
    uri: str | None = option(None, "The MLflow server that runs are logged to. Null logs nothing.")
    experiment: str = option("xdeepfm", "Its experiment, which is made if it does not exist.")


@dataclass
class Spark:
    master: str | None = option(
        None, "Null is spark-submit's master, or else `local[*]`, or no Spark for small files."
    )
    conf: dict[str, str] = option({}, "Spark properties.")


@dataclass
class Config:
    output: str = option("runs/xdeepfm", "The run's folder: any fsspec URL.")
    seed: int = option(0, "Seeds the weights, the order of rows and dropout.", least=0, below=2**31)
    overwrite: bool = option(False, "Replace results that were made with other settings or files.")
    data: Data = option(Data(), "")
    features: dict[str, Feature] = option({}, "")
    tasks: dict[str, Task] = option({}, "")
    dataset: Dataset = option(Dataset(), "")
    model: Model = option(Model(), "")
    train: Train = option(Train(), "")
    retrain: Retrain = option(Retrain(), "")
    report: Report = option(Report(), "")
    export: Export = option(Export(), "")
    mlflow: Mlflow = option(Mlflow(), "")
    spark: Spark = option(Spark(), "")
    storage: dict[str, Any] = option(
        {}, "fsspec options by protocol, as in `{s3: {endpoint_url: ...}}`."
    )

    sweep: list[Any] = option(
        [], "For `xdeepfm sweep`: a grid of `dotted.key: [values]`, or a list of grids."
    )

    def __post_init__(self) -> None:
        # Not a key: the loader lists here each key that it filled with a default, with that value.
        self.unset: dict[tuple[str, ...], Any] = {}

    @property
    def dataset_url(self) -> str:
        return self.dataset.url or f"{self.output.rstrip('/')}/dataset"
