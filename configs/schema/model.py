"""The keys under `model`."""

from dataclasses import dataclass
from typing import Any

from xdeepfm.configs.schema.option import option

ACTIVATIONS = ("identity", "relu", "sigmoid", "tanh", "silu")
FIELD_LISTS = ("fields", "context", "second_context")  # the keys of towers that name features


@dataclass
class Tower:
    fields: list[str] | None = option(
        None,
        "The features that this tower reads. If null, it reads all of them, except that crosses "
        "go only to the linear part.",
    )


@dataclass
class Cin(Tower):
    layers: list[int] = option(
        [32, 32], "The number of feature maps in each CIN layer.", least=1, most=4096
    )
    activation: str = option(
        "identity",
        "The activation after each layer. The faster, folded CIN needs `identity`.",
        choices=ACTIVATIONS,
    )
    bias: bool = option(False, "Whether each feature map has a bias.")
    split_half: bool = option(
        False,
        "Whether each layer passes half of its feature maps to the next layer and pools only the "
        "other half.",
    )
    rank: int | None = option(
        None, "If set, each feature map's weights are factored as U V^T with this rank.", least=1
    )
    pool_input: bool = option(
        False, "Whether the field embeddings are also pooled into the output."
    )


@dataclass
class Dnn(Tower):
    layers: list[int] = option(
        [200, 200], "The number of units in each hidden layer.", least=1, most=65536
    )
    activation: str = option("relu", "The activation after each hidden layer.", choices=ACTIVATIONS)
    dropout: float = option(0.2, "The dropout rate after each activation.", least=0, below=1)
    batch_norm: bool = option(
        False,
        "Whether batch normalisation comes before each activation. Each rank uses its own "
        "statistics.",
    )


@dataclass
class Attention(Tower):
    units: int = option(
        16, "The number of hidden units in AFM's attention network.", least=1, most=4096
    )
    dropout: float = option(0.0, "The dropout rate on the pooled pair products.", least=0, below=1)


@dataclass
class Cross(Tower):
    layers: int = option(3, "The number of cross layers.", least=1, most=32)
    matrix: bool = option(
        False, "Whether each layer has a weight matrix, as in DCN-V2, instead of a vector."
    )


@dataclass
class Trees(Tower):
    count: int = option(
        30,
        "The number of boosted trees. Each tree becomes one field of the logistic regression.",
        least=1,
        most=1000,
    )
    depth: int = option(5, "The depth of each tree.", least=1, most=12)
    lr: float = option(0.2, "The learning rate of boosting.", above=0, most=1)
    keep_features: bool = option(
        True, "Whether the logistic regression reads the features as well as the trees' leaves."
    )


@dataclass
class SelfAttention(Tower):
    layers: int = option(2, "The number of interacting layers in AutoInt.", least=1, most=32)
    heads: int = option(2, "The number of attention heads in each layer.", least=1, most=64)
    units: int = option(16, "The number of units in each head.", least=1, most=1024)


@dataclass
class Quadratic(Tower):
    layers: int = option(1, "The number of quadratic layers in QNN.", least=1, most=32)
    gates: int = option(
        1, "The number of gates that each layer adds up and multiplies by.", least=1, most=64
    )
    dropout: float = option(
        0.1, "The dropout rate on the gates and on each layer's output.", least=0, below=1
    )
    batch_norm: bool = option(
        False,
        "Whether batch normalisation comes before each gate's ReLU. Each rank uses its own "
        "statistics.",
    )


@dataclass
class Fusion:
    gate: list[int] = option(
        [64], "The number of units in each hidden layer of a stream's gate.", least=1, most=65536
    )
    context: list[str] = option(
        [],
        "The features that the first stream's gate reads. If empty, the gate is learned and is "
        "the same for all rows.",
    )
    second_context: list[str] = option(
        [],
        "The features that the second stream's gate reads. If empty, the gate is learned and is "
        "the same for all rows.",
    )
    heads: int = option(
        1,
        "The number of parts that the two streams' outputs are split into and fused pair by pair.",
        least=1,
    )


@dataclass
class Experts:
    count: int = option(4, "The number of experts that all tasks share.", least=1, most=64)
    own: int = option(
        1,
        "The number of experts that each task has to itself. It applies only to `ple`.",
        least=1,
        most=64,
    )
    levels: int = option(
        2, "The number of levels of experts and gates. It applies only to `ple`.", least=1, most=8
    )
    layers: list[int] = option(
        [64], "The number of units in each layer of an expert.", least=1, most=65536
    )
    tower: list[int] = option(
        [32], "The number of units in each layer of a task's tower.", least=1, most=65536
    )
    activation: str = option(
        "relu",
        "The activation after each layer of the experts and the towers.",
        choices=ACTIVATIONS,
    )


@dataclass
class Model:
    name: str = option(
        "xdeepfm", "The model: a name from models.md, or your own class as `package.module:Class`."
    )
    dim: int = option(
        10,
        "The width of the embeddings that the towers read, D. A table has this width unless its "
        "feature has a `dim` of its own.",
        least=1,
        most=1024,
    )
    embedding_dropout: float = option(
        0.0, "The dropout rate on the field embeddings.", least=0, below=1
    )
    linear: Tower = option(Tower())
    cin: Cin = option(Cin())
    dnn: Dnn = option(Dnn())
    fm: Tower = option(Tower())
    attention: Attention = option(Attention())
    cross: Cross = option(Cross())
    trees: Trees = option(Trees())
    product: str = option(
        "inner", "The kind of product in PNN's product layer.", choices=("inner", "outer", "both")
    )
    bottom: list[int] = option(
        [64],
        "The number of units in each hidden layer of DLRM's MLP over the numeric features.",
        least=1,
        most=65536,
    )
    self_attention: SelfAttention = option(SelfAttention())
    second_dnn: Dnn = option(Dnn(layers=[100]))
    fusion: Fusion = option(Fusion())
    quadratic: Quadratic = option(Quadratic())
    sharing: str = option(
        "shared", "How the tasks share the network.", choices=("shared", "mmoe", "ple")
    )
    experts: Experts = option(Experts())
    options: dict[str, Any] = option({}, "Values for the `Options` that your own model declares.")
