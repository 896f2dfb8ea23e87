"""The Compressed Interaction Network alone (Lian et al., KDD 2018)."""

from xdeepfm.configs.schema import Model
from xdeepfm.model.axes import FieldAxis
from xdeepfm.model.cin.module import CIN
from xdeepfm.model.fields import Inputs, View
from xdeepfm.model.heads import Towers
from xdeepfm.model.network import Network


class CINAlone(Network):
    def build(self, config: Model) -> None:
        self.cin_input = self.embeddings(self.choose(config.cin))
        self.cin = CIN.from_config(len(self.cin_input), config.cin)

    def towers(self, inputs: Inputs) -> Towers:
        return {"cin": self.cin.hidden(self.cin_input(inputs))}

    def field_axes(self) -> list[FieldAxis]:
        return self.cin.field_axes(self.cin_input.names)

    def field_readers(self) -> dict[str, View]:
        return {"cin": self.cin_input}
