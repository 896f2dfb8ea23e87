"""The keys under `train`."""

from dataclasses import dataclass

from xdeepfm.configs.schema.option import option

SHARDINGS = ("auto", "table_wise", "row_wise", "column_wise", "data_parallel")
RANKING_METRICS = {"gauc": "GAUC", "ndcg": "NDCG", "mrr": "MRR", "hit_rate": "hit rate"}


@dataclass
class DenseOptimizer:
    optimizer: str = option("adam", "For the towers' weights.", choices=("adam", "adagrad", "sgd"))
    lr: float = option(0.003, "Learning rate.", above=0)
    l2: float = option(
        0.0, "Adds l2/2 times the squared weight matrices to the mean loss.", least=0
    )


@dataclass
class TableRates:
    frozen: bool | None = option(None, "Keep the table as it starts.")
    lr: float | None = option(None, "In place of the tables' `lr`.", above=0)
    l2: float | None = option(None, "In place of the tables' `l2`.", least=0)


@dataclass
class Vectors:
    frozen: bool = option(False, "Keep the tables that start from pretrained vectors as they are.")
    lr_factor: float | None = option(
        None,
        "Multiplies their `lr`. Null is the share of training values that have no vector, and at "
        "least 0.1.",
        above=0,
    )
    l2: float | None = option(0.0, "Their `l2`. Null is that of the other tables.", least=0)


@dataclass
class TableOptimizer:
    optimizer: str = option(
        "adagrad",
        "For these tables, under any sharding.",
        choices=("adagrad", "rowwise_adagrad", "sgd", "ftrl", "adam"),
    )
    lr: float = option(0.05, "Learning rate.", above=0)
    l2: float | None = option(
        None,
        "Adds l2/2 times the squared table to the mean loss. Null is `prior` divided by the "
        "training rows, and at most 0.001.",
        least=0,
    )
    prior: float = option(50.0, "The L2 of the summed loss, where `l2` is null.", least=0)
    l1: float = option(
        0.0, "FTRL only. A weight is exactly zero until its summed gradient passes this.", least=0
    )
    eps: float = option(
        1e-8, "Added to the root of the summed squared gradients; FTRL's beta.", above=0
    )
    damping: float = option(
        0.0,
        "`adagrad` adds this over the batch size to `eps`, so that an id's first few rows move "
        "its weights less.",
        least=0,
    )
    init: float = option(0.01, "Standard deviation of the initial values.", least=0)
    features: dict[str, TableRates] = option({}, "")


@dataclass
class Checkpoints:
    steps: int | None = option(
        None, "Save every this many steps, as well as at each validation.", least=1
    )
    minutes: float | None = option(
        10.0, "Save when this long has passed since the last save.", above=0
    )
    keep: int = option(2, "The newest this many are kept, and the best.", least=1)


@dataclass
class Train:
    nproc: int = option(
        1, "Ranks that `run`, `train` and `evaluate` start here.", least=1, most=256
    )
    device: str = option(
        "auto", "`auto` takes GPUs if there are any.", choices=("auto", "cpu", "cuda")
    )
    epochs: int = option(20, "The most passes over the training rows.", least=1)
    batch_size: int = option(1024, "Rows a step, over all ranks.", least=1, most=2**24)
    eval_steps: int | None = option(
        None, "Validate every this many steps, as well as after each epoch.", least=1
    )
    monitor: str = option(
        "auc",
        "The validation metric that picks the best checkpoint, and ranks a sweep's runs.",
        choices=("auc", "logloss", *RANKING_METRICS),
    )
    top_k: int = option(10, "The places of a group that NDCG and the hit rate look at.", least=1)
    hide_ids: float | None = option(
        None,
        "The share of ids that training takes for unknown. Null chooses it for each feature, by "
        "how many of its validation ids are new.",
        least=0,
        below=1,
    )
    hide_features: list[str] | None = option(
        None,
        "The features whose ids are hidden. Null is all categories and bags with a vocabulary.",
    )
    least_gain: float = option(
        0.0, "A validation is a gain only if it beats the best by more than this.", least=0
    )
    patience: int = option(3, "Stop after this many validations with no gain.", least=1)
    plateau_patience: int = option(
        1, "Cut the learning rates after this many with no gain.", least=1
    )
    plateau_factor: float = option(0.3, "Multiplies all learning rates at a cut.", above=0, most=1)
    clip_norm: float | None = option(10.0, "The largest gradient norm of the towers.", above=0)
    average: float = option(
        0.3,
        "Evaluate and export weights averaged over about this last share of the steps. 0 is off.",
        least=0,
        most=1,
    )
    dense: DenseOptimizer = option(DenseOptimizer(), "")
    deep: TableOptimizer = option(TableOptimizer(lr=0.1), "")
    wide: TableOptimizer = option(TableOptimizer(prior=10.0, init=0.0), "")
    vectors: Vectors = option(Vectors(), "")
    start_from: str | None = option(
        None, "The output of a run or of retraining, whose weights and ids this model starts from."
    )
    sharding: str = option(
        "auto", "For all tables. `auto` asks TorchRec's planner.", choices=SHARDINGS
    )
    table_sharding: dict[str, str] = option({}, "Sharding by feature name.", choices=SHARDINGS)
    table_dtype: str = option(
        "float32",
        "How tables are stored. Their optimiser state stays float32.",
        choices=("float32", "float16"),
    )
    host_cache: float | None = option(
        None,
        "GPUs only: keep tables in host memory, with this share of each cached on the GPU.",
        above=0,
        most=1,
    )
    communication: str = option(
        "float32",
        "The precision in which pooled vectors and their gradients travel.",
        choices=("float32", "float16", "bfloat16"),
    )
    precision: str = option(
        "float32",
        "Of the towers' products in training. `auto` is bfloat16 where the hardware has it.",
        choices=("float32", "tf32", "bfloat16", "auto"),
    )
    fused_cin: bool = option(True, "Use the CIN's C or Triton kernels, if they pass their check.")
    cuda_graphs: bool | None = option(
        None, "On GPUs, replay the towers as CUDA graphs. Null does so for the built-in models."
    )
    profile_steps: int | None = option(
        None,
        "Write a `torch.profiler` trace of this many steps to `OUTPUT/profile`.",
        least=1,
        most=1000,
    )
    checkpoint: Checkpoints = option(Checkpoints(), "")
    timeout: float = option(
        300.0, "Seconds that a rank waits for the others before it fails.", least=1
    )
