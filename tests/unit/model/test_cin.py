import itertools
import math
import random

import pytest
import torch

from xdeepfm.model import CIN
from xdeepfm.model.cin import folded, module


def random_case(seed, depth, **options):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    step = 2 if options.get("split_half") else 1
    sizes = [draw.randint(1, 6) * step for _ in range(depth)]
    cin = CIN(draw.randint(1, 11), sizes, **options).double()
    for bias in cin.biases:
        torch.nn.init.normal_(bias)
    x = torch.randn(draw.randint(1, 9), cin.num_fields, draw.randint(1, 5), dtype=torch.float64)
    return cin, x.requires_grad_()


def assert_same_as_definition(cin, x, order=None):
    inputs, upstream = [x, *cin.parameters()], torch.randn(len(x), dtype=x.dtype)
    expected, found = cin.definition(x), cin(x, order)
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)
    gradients = [torch.autograd.grad(value, inputs, upstream) for value in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-10, atol=1e-10)


def orders(cin):
    return folded.multiply_adds([cin.num_fields + 1, *cin.layer_sizes[:-1]], 1)


def test_the_definition_is_the_papers_formula():
    cin, x = random_case(3, 3)
    expected = torch.zeros(len(x), dtype=x.dtype)
    for row, x0 in enumerate(x):
        below, pooled = x0, []
        for weight in cin.weights:
            maps = torch.zeros(len(weight), x0.shape[1], dtype=x.dtype)
            for h, i, j in itertools.product(*map(range, weight.shape)):
                maps[h] += weight[h, i, j] * below[i] * x0[j]
            pooled += [feature_map.sum() for feature_map in maps]
            below = maps
        expected[row] = sum(w * p for w, p in zip(cin.head, pooled, strict=True))
    torch.testing.assert_close(cin.definition(x), expected)


@pytest.mark.parametrize("depth", range(1, 6))
@pytest.mark.parametrize("seed", range(8))
def test_every_order_of_folding_equals_the_definition(depth, seed):
    cin, x = random_case(seed * 5 + depth, depth)
    for order in [None, *orders(cin)]:
        assert_same_as_definition(cin, x, order)


@pytest.mark.parametrize("seed", range(60))
def test_every_option_equals_the_definition(seed):
    draw = random.Random(seed)
    options = {name: draw.random() < 0.5 for name in ("bias", "split_half", "pool_input")}
    options["rank"] = draw.choice([None, 1, 3])
    options["activation"] = draw.choice(["identity"] * 4 + ["relu", "tanh", "sigmoid", "silu"])
    cin, x = random_case(seed, seed % 5 + 1, **options)
    for order in orders(cin) if options["activation"] == "identity" else [None]:
        assert_same_as_definition(cin, x, order)


@pytest.mark.parametrize("activation", ["identity", "relu"])
def test_tiles_join_up(monkeypatch, activation):
    monkeypatch.setattr(module, "CPU_TILE_VALUES", 1)
    cin = CIN(5, [4, 3, 2], activation=activation).double()
    x = torch.randn(401, 5, 3, dtype=torch.float64, requires_grad=True)
    for order in orders(cin):
        assert_same_as_definition(cin, x, order)


@pytest.mark.parametrize("options", [{}, {"activation": "tanh", "split_half": True}])
def test_float32_at_paper_size(options):
    torch.manual_seed(0)
    cin, x = CIN(39, [200, 200, 200], **options), torch.randn(67, 39, 10, requires_grad=True)
    inputs = [x, *cin.parameters()]
    expected = cin.definition(x)
    wanted = [expected, *torch.autograd.grad(expected.square().sum(), inputs)]
    for order in orders(cin):
        value = cin(x, order)
        for a, b in zip(
            [value, *torch.autograd.grad(value.square().sum(), inputs)], wanted, strict=True
        ):
            assert (a - b).norm() < 1e-5 * b.norm()


@pytest.mark.parametrize("sizes", [[48, 48], [48, 48, 48]])
@pytest.mark.parametrize("tasks", [1, 2])
def test_ranks_that_average_the_polynomials_gradient_get_the_whole_batchs(
    sizes, tasks, monkeypatch
):
    monkeypatch.setattr(module, "FEWEST_SAVED", 0)
    torch.manual_seed(0)
    cin, x = CIN(3, sizes, bias=True), torch.randn(9, 3, 4)
    heads, weights = torch.randn(tasks, len(cin.head)), list(cin.weights)
    expected = torch.autograd.grad((cin.pooled(x) @ heads.T).square().sum() / 2, weights)
    sent = []

    def average(grad):
        """Keeps what the first rank sends, and gives the second rank the mean."""
        sent.append(grad)
        return (grad + sent[-1 - tasks]) / 2 if len(sent) > tasks else grad

    assert cin.average_folded_gradient(average, 4096, 4, tasks)
    for rows in x.split([8, 1]):  # one row alone would not repay the fold
        found = torch.autograd.grad(cin.logits(rows, heads).square().sum(), weights)
    assert [len(grad) for grad in sent] == [math.comb(4 + len(sizes), 3)] * 2 * tasks
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < 1e-5 * b.norm()


@pytest.mark.parametrize(
    ("sizes", "options", "tasks"),
    [
        ([16, 16], {}, 1),
        ([200] * 4, {}, 1),
        ([200] * 3, {"activation": "relu"}, 1),
        ([200] * 3, {"rank": 4}, 1),
        ([200] * 3, {}, 30),
    ],
)
def test_other_cins_leave_their_gradient_to_the_trainer(sizes, options, tasks):
    assert not CIN(39, sizes, **options).average_folded_gradient(torch.clone, 2048, 10, tasks)


def test_the_public_shapes():
    cin = CIN(num_fields=7, layer_sizes=[5, 4])
    assert [weight.shape for weight in cin.weights] == [(5, 7, 7), (4, 5, 7)]
    assert cin.head.shape == (9,)
    assert cin(torch.zeros(0, 7, 3)).shape == (0,)


def test_one_map_of_upper_ones_is_the_pair_term_of_an_fm():
    cin, x = CIN(6, [1]), torch.randn(4, 6, 3)
    with torch.no_grad():
        cin.weights[0].copy_(torch.ones(6, 6).triu(1))
        cin.head.fill_(1)
    expected = sum((x[:, i] * x[:, j]).sum(1) for i, j in itertools.combinations(range(6), 2))
    torch.testing.assert_close(cin(x), expected)


def test_a_frozen_cin_scores_the_same():
    cin, x = CIN(20, [100, 100, 8], bias=True), torch.randn(5, 20, 4)
    cin.freeze()
    with torch.inference_mode():
        torch.testing.assert_close(cin(x), cin.definition(x), rtol=1e-4, atol=1e-4)
