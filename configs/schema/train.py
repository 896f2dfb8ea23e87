"""The keys under `train`."""

from dataclasses import dataclass

from xdeepfm.configs.schema.option import option

SHARDINGS = ("auto", "table_wise", "row_wise", "column_wise", "data_parallel")
RANKING_METRICS = {"gauc": "GAUC", "ndcg": "NDCG", "mrr": "MRR", "hit_rate": "hit rate"}
# These keys do not change the weights at a given step, so a run can continue with other values.
OPERATIONAL_TRAIN_KEYS = {
    "nproc",
    "device",
    "epochs",
    "sharding",
    "table_sharding",
    "checkpoint",
    "timeout",
    "host_cache",
    "fused_cin",
    "cuda_graphs",
    "profile_steps",
}


@dataclass
class DenseOptimizer:
    optimizer: str = option(
        "adam", "The optimiser for the towers' weights.", choices=("adam", "adagrad", "sgd")
    )
    lr: float = option(0.003, "The learning rate of the towers' weights.", above=0)
    l2: float = option(
        0.0,
        "The L2 penalty: l2/2 times the squared weight matrices is added to the mean loss.",
        least=0,
    )


@dataclass
class TableRates:
    frozen: bool | None = option(None, "Whether this feature's table keeps its initial values.")
    lr: float | None = option(None, "Overrides the tables' `lr` for this feature.", above=0)
    l2: float | None = option(None, "Overrides the tables' `l2` for this feature.", least=0)


@dataclass
class Vectors:
    frozen: bool = option(
        False, "Whether tables that start from pretrained vectors keep their initial values."
    )
    lr_factor: float | None = option(
        None,
        "The factor on the `lr` of tables that start from pretrained vectors. If null, it is the "
        "share of training values that have no vector, and at least 0.1.",
        above=0,
    )
    l2: float | None = option(
        0.0,
        "The `l2` of tables that start from pretrained vectors. If null, it is the same as for "
        "the other tables.",
        least=0,
    )


@dataclass
class TableOptimizer:
    optimizer: str = option(
        "adagrad",
        "The optimiser for these tables, under any sharding.",
        choices=("adagrad", "rowwise_adagrad", "sgd", "ftrl", "adam"),
    )
    lr: float = option(0.05, "The learning rate of these tables.", above=0)
    l2: float | None = option(
        None,
        "The L2 penalty: l2/2 times the squared table is added to the mean loss. If null, it is "
        "`prior` divided by the number of training rows, and at most 0.001.",
        least=0,
    )
    prior: float = option(
        50.0, "The L2 penalty on the summed loss. It is used when `l2` is null.", least=0
    )
    l1: float = option(
        0.0,
        "FTRL's L1 penalty: a weight stays exactly zero until its summed gradient exceeds this "
        "value. It applies only to `ftrl`.",
        least=0,
    )
    eps: float = option(
        1e-8,
        "The constant that is added to the square root of the summed squared gradients. For FTRL, "
        "it is beta.",
        above=0,
    )
    damping: float = option(
        0.0,
        "`adagrad` adds this value, divided by the batch size, to `eps`, so that an id's first "
        "few rows move its weights less.",
        least=0,
    )
    init: float = option(0.01, "The standard deviation of the tables' initial values.", least=0)
    features: dict[str, TableRates] = option({})


@dataclass
class Checkpoints:
    steps: int | None = option(
        None,
        "If set, a checkpoint is saved every this many steps, as well as at each validation.",
        least=1,
    )
    minutes: float | None = option(
        10.0,
        "A checkpoint is saved when this many minutes have passed since the last one.",
        above=0,
    )
    keep: int = option(
        2,
        "The number of most recent checkpoints that are kept, in addition to the best one.",
        least=1,
    )


@dataclass
class Train:
    nproc: int = option(
        1,
        "The number of ranks that `run`, `train` and `evaluate` start on this machine.",
        least=1,
        most=256,
    )
    device: str = option(
        "auto",
        "The device to train on. `auto` uses GPUs if there are any.",
        choices=("auto", "cpu", "cuda"),
    )
    epochs: int = option(20, "The maximum number of passes over the training rows.", least=1)
    batch_size: int = option(
        1024, "The number of rows in a step, summed over all ranks.", least=1, most=2**24
    )
    eval_steps: int | None = option(
        None,
        "If set, the model is validated every this many steps, as well as after each epoch.",
        least=1,
    )
    monitor: str = option(
        "auc",
        "The validation metric that picks the best checkpoint and ranks a sweep's runs.",
        choices=("auc", "logloss", *RANKING_METRICS),
    )
    top_k: int = option(
        10, "The number of top positions in a group that NDCG and the hit rate count.", least=1
    )
    ranking_loss: float = option(
        0.0,
        "The weight of a listwise loss within `data.group`, which is added to the pointwise loss. "
        "Changing it from or to 0 needs a new dataset.",
        least=0,
    )
    hide_ids: float | None = option(
        None,
        "The share of ids that training treats as unknown. If null, it is chosen for each feature "
        "from the share of its validation ids that are new.",
        least=0,
        below=1,
    )
    hide_features: list[str] | None = option(
        None,
        "The features whose ids `hide_ids` hides. If null, they are all categorical and "
        "multi-valued features that have a vocabulary.",
    )
    least_gain: float = option(
        0.0,
        "A validation counts as an improvement only if it beats the best one by more than this.",
        least=0,
    )
    patience: int = option(
        3, "Training stops after this many validations without an improvement.", least=1
    )
    plateau_patience: int = option(
        1,
        "The learning rates are reduced after this many validations without an improvement.",
        least=1,
    )
    plateau_factor: float = option(
        0.3,
        "The factor by which all learning rates are multiplied at each reduction.",
        above=0,
        most=1,
    )
    clip_norm: float | None = option(
        10.0, "The norm to which the towers' gradient is clipped.", above=0
    )
    average: float = option(
        0.3,
        "Evaluation and export use weights that are averaged over about this last share of the "
        "steps. Set to 0 to disable averaging.",
        least=0,
        most=1,
    )
    dense: DenseOptimizer = option(DenseOptimizer())
    deep: TableOptimizer = option(TableOptimizer(lr=0.1))
    wide: TableOptimizer = option(TableOptimizer(prior=10.0, init=0.0))
    vectors: Vectors = option(Vectors())
    start_from: str | None = option(
        None,
        "The output folder of a run or of retraining. The model starts from the weights and ids "
        "that are stored there.",
    )
    sharding: str = option(
        "auto",
        "How all tables are sharded. With `auto`, TorchRec's planner decides.",
        choices=SHARDINGS,
    )
    table_sharding: dict[str, str] = option(
        {}, "The sharding of single tables, by feature name.", choices=SHARDINGS
    )
    table_dtype: str = option(
        "float32",
        "The type in which tables are stored. Their optimiser state stays float32.",
        choices=("float32", "float16"),
    )
    host_cache: float | None = option(
        None,
        "If set, tables are kept in host memory, and this share of each is cached on the GPU. It "
        "applies only to GPUs.",
        above=0,
        most=1,
    )
    communication: str = option(
        "float32",
        "The precision in which pooled vectors and their gradients are sent between ranks.",
        choices=("float32", "float16", "bfloat16"),
    )
    precision: str = option(
        "float32",
        "The precision of the towers' matrix products in training. `auto` uses bfloat16 if the "
        "hardware supports it.",
        choices=("float32", "tf32", "bfloat16", "auto"),
    )
    fused_cin: bool = option(
        True,
        "Whether the CIN uses its C or Triton kernels, provided that they pass their self-check.",
    )
    cuda_graphs: bool | None = option(
        None,
        "Whether the towers are replayed as CUDA graphs on GPUs. If null, they are for the "
        "built-in models.",
    )
    profile_steps: int | None = option(
        None,
        "If set, a `torch.profiler` trace of this many steps is written to `OUTPUT/profile`.",
        least=1,
        most=1000,
    )
    checkpoint: Checkpoints = option(Checkpoints())
    timeout: float = option(
        300.0,
        "The number of seconds that a rank waits for the other ranks before it fails.",
        least=1,
    )
