"""The keys under `model`."""

from dataclasses import dataclass
from typing import Any

from xdeepfm.configs.schema.option import option

ACTIVATIONS = ("identity", "relu", "sigmoid", "tanh", "silu")
FIELD_LISTS = ("fields", "context", "second_context")  # the keys of towers that name features


@dataclass
class Tower:
    fields: list[str] | None = option(
        None, "The features it sees. Null is all; crosses then go to the linear part alone."
    )


@dataclass
class Cin(Tower):
    layers: list[int] = option([32, 32], "Feature maps per layer.", least=1, most=4096)
    activation: str = option("identity", "Only the identity can be folded.", choices=ACTIVATIONS)
    bias: bool = option(False, "Add a bias to each feature map.")
    split_half: bool = option(False, "Pass half of a layer's maps on, and pool the other half.")
    rank: int | None = option(None, "Factor each map's weights as U V^T of this rank.", least=1)
    pool_input: bool = option(False, "Pool the field embeddings into the output too.")


@dataclass
class Dnn(Tower):
    layers: list[int] = option([200, 200], "Units per hidden layer.", least=1, most=65536)
    activation: str = option("relu", "After each hidden layer.", choices=ACTIVATIONS)
    dropout: float = option(0.2, "After each activation.", least=0, below=1)
    batch_norm: bool = option(False, "Before each activation, with each rank's own statistics.")


@dataclass
class Attention(Tower):
    units: int = option(16, "Hidden units of AFM's attention network.", least=1, most=4096)
    dropout: float = option(0.0, "On the pooled pair products.", least=0, below=1)


@dataclass
class Cross(Tower):
    layers: int = option(3, "Cross layers.", least=1, most=32)
    matrix: bool = option(False, "DCN-V2's matrix in each layer, in place of a vector.")


@dataclass
class Trees(Tower):
    count: int = option(30, "Boosted trees, each a field of the LR.", least=1, most=1000)
    depth: int = option(5, "Of each tree.", least=1, most=12)
    lr: float = option(0.2, "Boosting's step size.", above=0, most=1)
    keep_features: bool = option(True, "Give the LR the features too, beside the leaves.")


@dataclass
class SelfAttention(Tower):
    layers: int = option(2, "AutoInt's interacting layers.", least=1, most=32)
    heads: int = option(2, "In each layer.", least=1, most=64)
    units: int = option(16, "Of each head.", least=1, most=1024)


@dataclass
class Fusion:
    gate: list[int] = option([64], "Hidden units of each stream's gate.", least=1, most=65536)
    context: list[str] = option([], "The features that the first stream's gate sees.")
    second_context: list[str] = option([], "The same for the second. With none, a gate is learned.")
    heads: int = option(1, "Parts of the two streams' outputs, fused pair by pair.", least=1)


@dataclass
class Experts:
    count: int = option(4, "Experts that all tasks share.", least=1, most=64)
    own: int = option(1, "`ple` only: each task's own experts.", least=1, most=64)
    levels: int = option(2, "`ple` only: levels of experts and gates.", least=1, most=8)
    layers: list[int] = option([64], "Units per layer of an expert.", least=1, most=65536)
    tower: list[int] = option([32], "Units per layer of each task's tower.", least=1, most=65536)
    activation: str = option("relu", "After each of these layers.", choices=ACTIVATIONS)


@dataclass
class Model:
    name: str = option("xdeepfm", "A name in models.md, or your own `package.module:Class`.")
    dim: int = option(10, "The embedding width, D.", least=1, most=1024)
    embedding_dropout: float = option(0.0, "Dropout on the field embeddings.", least=0, below=1)
    linear: Tower = option(Tower(), "")
    cin: Cin = option(Cin(), "")
    dnn: Dnn = option(Dnn(), "")
    fm: Tower = option(Tower(), "")
    attention: Attention = option(Attention(), "")
    cross: Cross = option(Cross(), "")
    trees: Trees = option(Trees(), "")
    product: str = option("inner", "PNN's product layer.", choices=("inner", "outer", "both"))
    bottom: list[int] = option(
        [64], "Hidden units of DLRM's MLP over the numeric features.", least=1, most=65536
    )
    self_attention: SelfAttention = option(SelfAttention(), "")
    second_dnn: Dnn = option(Dnn(layers=[100]), "")
    fusion: Fusion = option(Fusion(), "")
    sharing: str = option("shared", "Between tasks.", choices=("shared", "mmoe", "ple"))
    experts: Experts = option(Experts(), "")
    options: dict[str, Any] = option({}, "Those that your own model declares.")
