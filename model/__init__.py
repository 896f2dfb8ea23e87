"""The networks, as plain one-device PyTorch. docs/extending.md says how to write another."""

from xdeepfm.configs.schema import option
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.layers.hidden import Hidden
from xdeepfm.model.layers.mlp import MLP
from xdeepfm.model.network import Network

__all__ = ["CIN", "MLP", "FieldAxis", "Hidden", "Network", "option"]
