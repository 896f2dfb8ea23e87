"""Each value of `model.name`. Its options are in configs/presets/models."""

from xdeepfm.model.network import Network
from xdeepfm.model.networks.afm import AFM
from xdeepfm.model.networks.cin import CINAlone
from xdeepfm.model.networks.dcn import DCN
from xdeepfm.model.networks.deep_ffm import DeepFFM
from xdeepfm.model.networks.deepfm import DeepFM
from xdeepfm.model.networks.dnn import DNN
from xdeepfm.model.networks.ffm import FFM
from xdeepfm.model.networks.fm import FM
from xdeepfm.model.networks.fnn import FNN
from xdeepfm.model.networks.gbdt_lr import GBDTLR
from xdeepfm.model.networks.lr import LR
from xdeepfm.model.networks.neural_ffm import NeuralFFM
from xdeepfm.model.networks.nfm import NFM
from xdeepfm.model.networks.pnn import PNN
from xdeepfm.model.networks.wide_deep import WideDeep
from xdeepfm.model.networks.xdeepfm import XDeepFM

NETWORKS: dict[str, type[Network]] = {
    "lr": LR,
    "gbdt_lr": GBDTLR,
    "fm": FM,
    "ffm": FFM,
    "dnn": DNN,
    "fnn": FNN,
    "pnn": PNN,
    "wide_deep": WideDeep,
    "deepfm": DeepFM,
    "nfm": NFM,
    "afm": AFM,
    "dcn": DCN,
    "neural_ffm": NeuralFFM,
    "deep_ffm": DeepFFM,
    "cin": CINAlone,
    "xdeepfm": XDeepFM,
}
