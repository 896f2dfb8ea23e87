"""Each value of `model.name`, and what it needs. Spark reads this too, so it imports no torch."""

from dataclasses import dataclass

from xdeepfm.configs.errors import UserError, nearest


@dataclass(frozen=True)
class ModelSpec:
    network: str  # `file.Class` in model/networks
    towers: str  # the keys under `model` that it takes, with spaces between them
    defaults: tuple[str, ...] = ()  # overrides of the schema's defaults
    tuned_for: tuple[str, ...] = ()  # keys that, if the config sets one, void those defaults
    summed_rate: float | None = None  # the most that those give `train.wide.lr` over all features
    embeddings: bool = True  # whether it takes `dim` and `embedding_dropout` too
    hidden: bool = True  # whether a tower has a hidden vector, for experts to read
    needs_trees: bool = False  # whether Spark fits boosted trees for it
    pretrained_by: str | None = None  # a model that is trained first, and whose tables start these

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
# All features' weights step at once, so with many the logit would overshoot.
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
}
_SECTIONS = " ".join(dict.fromkeys(key for spec in MODELS.values() for key in spec.towers.split()))


def is_own_model(name: str) -> bool:
    """Whether it names a user's class, as `package.module:Class`."""
    return ":" in name


def model_spec(name: str) -> ModelSpec:
    """It imports nothing, so a user's model is taken to have every option."""
    if is_own_model(name):
        return ModelSpec(name, f"{_SECTIONS} options")
    if name not in MODELS:
        raise UserError(
            f"model.name: there is no model {name!r}. {nearest(name, MODELS)} Name your own as "
            "package.module:Class."
        )
    return MODELS[name]
