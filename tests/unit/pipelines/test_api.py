"""The Python API's imports and checks."""

import sys

import pytest
from support import command

import xdeepfm


def test_importing_loads_neither_torch_nor_spark():
    script = (
        "import sys, xdeepfm; xdeepfm.load_config('demo'); xdeepfm.run, xdeepfm.RunResult;"
        "print(sorted({'torch', 'pyspark'} & set(sys.modules)))"
    )
    assert command(sys.executable, "-c", script).stdout == "[]\n"


def test_a_config_changed_in_python_is_checked_again(clicks):
    config = xdeepfm.load_config(clicks.config)
    config.train.epochs = 0
    with pytest.raises(xdeepfm.UserError, match=r"train\.epochs must be at least 1"):
        xdeepfm.run(config)
