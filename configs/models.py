"""The table of built-in models. Spark jobs read it too, so this module must not import torch."""

from dataclasses import dataclass

from xdeepfm.configs.errors import UserError, nearest


@dataclass(frozen=True)
class ModelSpec:
    network: str  # `file.Class` in model/networks
    towers: str  # the sections under `model` that the network reads, separated by spaces
    defaults: tuple[str, ...] = ()  # overrides of the schema's defaults
    tuned_for: tuple[str, ...] = ()  # if the config sets one of these keys, `defaults` is ignored
    summed_rate: float | None = None  # caps the default `train.wide.lr` times the feature count
    embeddings: bool = True  # whether `model.dim` and `model.embedding_dropout` apply
    hidden: bool = True  # whether a tower has a hidden vector, for experts to read
    needs_trees: bool = False  # whether Spark fits boosted trees for the model
    pretrained_by: str | None = None  # a model that is trained first, to initialise the tables

    @property
    def options(self) -> list[str]:
        shared = ["dim", "embedding_dropout"] if self.embeddings else []
        return [*shared, *self.towers.split(), "sharing", "experts"]


_NARROW = ("model.dim=4",)  # a field-aware table holds a vector for every other field
# Products of smaller vectors are too faint, and the L2 takes them to zero.
_NARROW_AND_LARGE = (*_NARROW, "train.deep.init=0.1")
# With no other tower to carry them, first-order weights must go far, and under little L2. The
# damping then holds back the rare ids, and validation decides when to stop.
_LINEAR = ("train.wide={lr: 1.5, prior: 0.1, damping: 20}", "train.epochs=40")
_LINEAR_STEP = ("train.wide.lr", "train.wide.optimizer")
# All features' weights move in each step, so with many features the logit would overshoot.
_LINEAR_RATE = 15.0
_FTRL_AND_ADAGRAD = (
    "train.wide.optimizer=ftrl",
    "train.deep.optimizer=adagrad",
    "train.dense.optimizer=adagrad",
    "train.dense.lr=0.01",
)

MODELS = {
    "lr": ModelSpec(
        "lr.LR", "linear", _LINEAR, _LINEAR_STEP, _LINEAR_RATE, embeddings=False, hidden=False
    ),
    "gbdt_lr": ModelSpec(
        "gbdt_lr.GBDTLR",
        "linear trees",
        _LINEAR,
        _LINEAR_STEP,
        _LINEAR_RATE,
        embeddings=False,
        hidden=False,
        needs_trees=True,
    ),
    "fm": ModelSpec("fm.FM", "linear fm", hidden=False),
    "ffm": ModelSpec("ffm.FFM", "linear fm", _NARROW, hidden=False),
    "dnn": ModelSpec("dnn.DNN", "dnn"),
    "fnn": ModelSpec("fnn.FNN", "dnn", pretrained_by="fm"),
    "pnn": ModelSpec("pnn.PNN", "product dnn"),
    "wide_deep": ModelSpec("wide_deep.WideDeep", "linear dnn", _FTRL_AND_ADAGRAD),
    "deepfm": ModelSpec("deepfm.DeepFM", "linear fm dnn"),
    "nfm": ModelSpec("nfm.NFM", "linear dnn"),
    "afm": ModelSpec("afm.AFM", "linear attention"),
    "dcn": ModelSpec("dcn.DCN", "cross dnn"),
    "cross": ModelSpec("cross.CrossAlone", "cross"),
    "neural_ffm": ModelSpec("neural_ffm.NeuralFFM", "linear dnn", _NARROW_AND_LARGE),
    "deep_ffm": ModelSpec("deep_ffm.DeepFFM", "linear fm dnn", _NARROW),
    "cin": ModelSpec("cin.CINAlone", "cin"),
    "xdeepfm": ModelSpec("xdeepfm.XDeepFM", "linear cin dnn"),
    "dlrm": ModelSpec("dlrm.DLRM", "bottom dnn"),
    "autoint": ModelSpec("autoint.AutoInt", "self_attention dnn"),
    "final_mlp": ModelSpec("final_mlp.FinalMLP", "dnn second_dnn fusion"),
    "qnn": ModelSpec("qnn.QNN", "linear quadratic"),
}
_SECTIONS = " ".join(dict.fromkeys(key for spec in MODELS.values() for key in spec.towers.split()))


def is_own_model(name: str) -> bool:
    """Returns whether the name refers to a user's class, as `package.module:Class`."""
    return ":" in name


def model_spec(name: str) -> ModelSpec:
    """Returns the model's spec without importing anything. A user's model gets every section."""
    if is_own_model(name):
        return ModelSpec(name, f"{_SECTIONS} options")
    if name not in MODELS:
        raise UserError(
            f"model.name: there is no model {name!r}. {nearest(name, MODELS)} Name your own as "
            "package.module:Class."
        )
    return MODELS[name]
