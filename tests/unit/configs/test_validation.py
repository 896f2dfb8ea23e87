"""Types and limits, for the schema's sections and for a user's own `Options`."""

import dataclasses
import re
from dataclasses import dataclass, field

import pytest

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.own_models import read_options
from xdeepfm.configs.schema import Data, Join, option
from xdeepfm.configs.stored import without_stored_defaults
from xdeepfm.pipelines.config import check_config, load_config


@dataclass
class Block:
    width: int = option(4, "Units.", least=1)
    depth: int = 1


@dataclass
class Options:
    rate: float | None = option(None, "A rate.", above=0, most=1)
    kernel: int = option(3, "A size.", choices=(3, 5))
    shape: tuple[int, int] = (1, 1)
    block: Block = field(default_factory=lambda: Block(depth=7))
    text: str = ""

    def __post_init__(self):
        if self.text == "bad":
            raise ValueError("text cannot be bad")


def options(**given):
    return read_options(type("Network", (), {"Options": Options}), given)


def test_own_options_are_converted_and_keep_their_nested_defaults():
    found = options(rate="1e-2", kernel="5", shape=["2", 3], block={"width": "9"}, text="${x}")
    assert found == Options(0.01, 5, (2, 3), Block(9, 7), "${x}")
    assert options(**dataclasses.asdict(found)) == found


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rate": 2}, "model.options.rate must be at most 1, not 2.0."),
        ({"rate": True}, "model.options.rate takes a number, not 'true'."),
        ({"kernel": 4}, "model.options.kernel cannot be 4. Choose from: 3, 5."),
        ({"kernel": "2.5"}, "model.options.kernel takes a whole number, not '2.5'."),
        ({"kernel": None}, "model.options.kernel cannot be null."),
        ({"shape": [1, "x"]}, "model.options.shape"),
        ({"block": {"widht": 1}}, "Did you mean 'model.options.block.width'?"),
        ({"block": {"width": 0}}, "model.options.block.width must be at least 1, not 0."),
        ({"text": "bad"}, "model.options: text cannot be bad"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(UserError, match=re.escape(message)):
        options(**given)


def test_a_later_layer_may_mend_a_range_but_not_a_type():
    assert load_config("demo", ["train.epochs=0", "train.epochs=2"]).train.epochs == 2
    with pytest.raises(UserError, match="takes a whole number"):
        load_config("demo", ["train.epochs=x", "train.epochs=2"])


def test_a_config_that_a_program_changed_is_checked_again():
    config = load_config("demo")
    config.features["user"].min_count = 0
    with pytest.raises(UserError, match=r"features\.user\.min_count must be at least 1"):
        check_config(config)


def test_shared_source_keys_keep_the_order_that_stored_fingerprints_have():
    join = Join(url=["a"], as_of="t", time_format="unix", prefix="p", sql="log", missing=["-"])
    data = Data(train=["b"], sql="log", label="y", missing=["-"], time="t", time_format="unix")
    data.joins["items"] = join
    stored = without_stored_defaults(data, "data")
    assert " ".join(stored) == "train sql label missing split time time_format joins"
    assert " ".join(stored["joins"]["items"]) == "url as_of time_format prefix sql missing"
