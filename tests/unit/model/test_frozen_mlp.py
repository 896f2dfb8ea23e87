"""The scoring kernel of an MLP, against the MLP."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xdeepfm.configs.schema import Dnn
from xdeepfm.model.layers.frozen_mlp import FrozenMLP
from xdeepfm.model.layers.mlp import MLP


def trained(inputs, **options):
    torch.manual_seed(0)
    mlp = MLP(inputs, Dnn(**options))
    mlp(torch.randn(50, inputs) + 1)  # which moves batch norm's statistics
    for parameter in mlp.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return mlp.eval().requires_grad_(False)


@given(
    st.lists(st.booleans(), min_size=1, max_size=20),
    st.integers(1, 11),
    st.lists(st.sampled_from([1, 7, 64, 65, 100, 170]), min_size=1, max_size=3),
    st.sampled_from([1, 5, 129, 600]),
    st.booleans(),
)
def test_it_gives_the_mlps_values_in_any_context(is_shared, dim, layers, rows, batch_norm):
    mlp = trained(len(is_shared) * dim, layers=layers, batch_norm=batch_norm)
    x = torch.randn(rows, len(is_shared), dim)
    x = torch.where(torch.tensor(is_shared)[:, None], x[:1], x).flatten(1)
    frozen, expected = FrozenMLP.of(mlp), mlp(x)
    with torch.inference_mode():
        for each in (frozen, frozen.in_context(is_shared, dim)):
            torch.testing.assert_close(each(x).vector(), expected.vector(), rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(each(x).logit(), expected.logit(), rtol=1e-4, atol=1e-4)


def test_a_row_scores_the_same_anywhere_on_any_threads_and_a_nan_shows():
    frozen, x = FrozenMLP.of(trained(30, layers=[40, 40])), torch.randn(700, 30)
    x[3, 5] = torch.nan
    with torch.inference_mode():
        alone = torch.cat([frozen(row[None]).logit() for row in x])
        torch.set_num_threads(2)
        together = frozen(x).logit()
        torch.set_num_threads(1)
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)
    assert alone.isnan().nonzero().tolist() == [[3]]


@pytest.mark.parametrize("options", [{"activation": "tanh"}, {"layers": []}])
def test_other_layers_stay_in_pytorch(options):
    mlp = trained(4, **options)
    assert FrozenMLP.of(mlp) is mlp
