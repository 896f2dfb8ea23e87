"""Deep & Cross (Wang et al., ADKDD 2017): the cross network and an MLP, side by side."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.fields import Inputs
from xdeepfm.model.heads import Towers
from xdeepfm.model.layers.mlp import MLP, input_axis
from xdeepfm.model.networks.cross import CrossAlone, Stacked


class DCN(CrossAlone):
    def build(self, config: Model) -> None:
        super().build(config)
        self.dnn_input = Stacked(self, config.dnn)
        self.dnn = MLP(self.dnn_input.size, config.dnn)

    def towers(self, inputs: Inputs) -> Towers:
        return {**super().towers(inputs), "dnn": self.dnn(self.dnn_input(inputs))}

    def field_axes(self) -> list[FieldAxis]:
        return [*super().field_axes(), input_axis(self.dnn, self.dnn_input.labels())]
