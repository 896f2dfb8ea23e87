"""Heads, experts, conditional tasks and attention over a history, against formulas in loops."""

import pytest
import torch
from torch import nn

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.models import MODELS
from xdeepfm.configs.schema import Cin, Dnn, Experts, Model
from xdeepfm.model import Network, tasks
from xdeepfm.model.fields import DENSE, Field
from xdeepfm.model.layers.attention import SMALL, TargetAttention
from xdeepfm.model.layers.experts import GatedExperts
from xdeepfm.model.registry import network_class
from xdeepfm.model.tasks import TaskSpec

FIELDS = [
    Field("history", "item", 9, sequence=4, target="item"),
    Field("user", "user", 5),
    Field("item", "item", 9),
    Field("price", "price", 4, numeric=True),
]
TASKS = [TaskSpec("like", given=0), TaskSpec("watch", is_binary=False, mean=5, deviation=2)]


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.double().eval()


def inputs_for(network, lengths=(0, 1, 3, 4)):
    inputs = {
        name: torch.randn(4, len(group.bags()), group.width).double()
        for name, group in network.groups.items()
    }
    inputs[DENSE] = torch.randn(4, sum(network.dense_widths.values())).double()
    if "history" in network.dense_widths:
        inputs[DENSE][:, -1] = torch.tensor(lengths)
    return inputs


def small(name, sharing="shared"):
    return Model(name, 3, dnn=Dnn(layers=[6]), cin=Cin(layers=[3, 2]), sharing=sharing)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_takes_tasks_and_a_history_and_leaves_no_weight_unused(name):
    for sharing in ("shared", "mmoe", "ple"):
        if sharing != "shared" and not MODELS[name].hidden:
            with pytest.raises(UserError, match="needs a hidden vector"):
                network_class(name)(small(name, sharing), FIELDS, TASKS)
            continue
        network = randomised(network_class(name)(small(name, sharing), FIELDS, TASKS))
        outputs = network.outputs(inputs_for(network))
        assert outputs.shape == (4, 3)
        assert torch.pdist((outputs - outputs.mean(0)).T).min() > 1e-3  # by more than a bias
        outputs.sum().backward()
        assert [key for key, each in network.named_parameters() if each.grad is None] == []


@pytest.mark.parametrize("name", MODELS)
def test_the_main_task_keeps_the_names_and_the_formula_of_a_model_with_one_label(name):
    if name == "fnn":
        pytest.skip("its MLP reads each task's first-order weight")
    several = randomised(network_class(name)(small(name), FIELDS, TASKS))
    alone = network_class(name)(small(name), FIELDS).double().eval()
    weights = several.state_dict() | {"bias": several.bias[:1]}
    alone.load_state_dict({key: weights[key] for key in alone.state_dict()})
    inputs = inputs_for(several)
    first = {key: value[:, :, :1] if key == "wide" else value for key, value in inputs.items()}
    torch.testing.assert_close(several(inputs), alone(first))


def test_the_cin_serves_every_task():
    network = randomised(network_class("xdeepfm")(small("xdeepfm"), FIELDS[1:], TASKS))
    inputs = inputs_for(network)
    found = network.tower_logits(inputs)["cin"]
    for at, head in enumerate(network.task_heads.others[0], 1):
        network.cin.head.data = head.data
        torch.testing.assert_close(found[:, at], network.cin.definition(inputs["deep"]))


def relu_layers(modules, x):
    for layer in (each for each in modules if isinstance(each, nn.Linear)):
        x = layer.weight @ x if layer.bias is None else (layer.weight @ x + layer.bias).relu()
    return x


def gated(gate, x, outputs):
    scores = (gate.weight @ x).exp()
    return sum(score / scores.sum() * own for score, own in zip(scores, outputs, strict=True))


def test_mmoe_is_the_papers():
    module = randomised(GatedExperts(5, 3, "mmoe", Experts(count=3, layers=[4, 4], tower=[3])))
    x, (level,) = torch.randn(2, 5).double(), module.levels
    for row, found in zip(x, module(x), strict=True):
        outputs = [relu_layers(expert, row) for expert in level.shared]
        pairs = zip(module.towers, level.gates, strict=True)
        expected = [relu_layers(tower, gated(gate, row, outputs)) for tower, gate in pairs]
        torch.testing.assert_close(found, torch.cat(expected))


def test_ple_is_the_papers():
    module = randomised(GatedExperts(5, 2, "ple", Experts(count=2, own=2, levels=3, layers=[4])))
    x = torch.randn(2, 5).double()
    for row, found in zip(x, module(x), strict=True):
        by_task, common = [row, row], row
        for level in module.levels:
            shared = [relu_layers(expert, common) for expert in level.shared]
            own = [[relu_layers(e, by_task[t]) for e in level.own[2 * t :][:2]] for t in (0, 1)]
            by_task = [gated(level.gates[t], by_task[t], own[t] + shared) for t in (0, 1)]
            if level is not module.levels[-1]:
                common = gated(level.shared_gate, common, own[0] + own[1] + shared)
        torch.testing.assert_close(found, torch.cat(list(map(relu_layers, module.towers, by_task))))


def test_a_conditional_task_is_a_product_of_probabilities_even_at_the_extremes():
    chain = [TaskSpec("a", given=0), TaskSpec("b", given=1), TaskSpec("c", False, 1, 1, 5, 2)]
    torch.manual_seed(0)
    outputs = (torch.randn(200, 4) * torch.logspace(-1, 2, 200)[:, None]).requires_grad_()
    found = tasks.scores(outputs, chain, shift=-1.5)
    own = outputs.double()
    main = (own[:, 0] - 1.5).sigmoid()
    a = main * own[:, 1].sigmoid()
    expected = torch.stack([main, a, a * own[:, 2].sigmoid()], 1)
    torch.testing.assert_close(found[:, :3].double().sigmoid(), expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(found[:, 3], (a * (5 + 2 * own[:, 3])).float(), rtol=1e-4, atol=1e-4)
    tasks.loss(found[:, 1:], torch.ones(200, 3), torch.ones(200, 3), chain).backward()
    assert outputs.grad.isfinite().all()


def test_attention_is_its_formula_and_padding_has_no_effect():
    attention = randomised(TargetAttention(4, 3))
    history, target = torch.randn(4, 4, 3).double(), torch.randn(4, 3).double()
    lengths = [0, 1, 3, 4]
    found = attention(history, target, torch.tensor(lengths).double())

    def direction(x):
        return x / (x.square().mean() + SMALL).sqrt()

    for row, length in enumerate(lengths):
        q, expected = direction(target[row]), torch.zeros(3).double()
        for place in range(4 - length, 4):
            k = direction(history[row, place])
            units = attention.target(q) + attention.entry(torch.cat([k, q * k, (q @ k / 3)[None]]))
            a = attention.score(units * units.sigmoid()) + q @ k / 3 + attention.place_scores[place]
            expected += a * (history[row, place] + attention.place_vectors[place]) / length**0.5
        torch.testing.assert_close(found[row], expected)
        history[row, : 4 - length] = 1e3
    assert torch.equal(attention(history, target, torch.tensor(lengths).double()), found)
    assert not found[0].any()


def test_a_tower_of_the_wrong_shape_is_refused_and_not_broadcast():
    class Wrong(Network):
        def build(self, config):
            self.vectors = self.embeddings(self.choose())

        def towers(self, inputs):
            return {"mine": self.vectors(inputs).sum(1)}

    network = Wrong(Model(dim=3), FIELDS[1:])
    with pytest.raises(UserError, match=r"tower 'mine' gives the shape \(4, 3\)"):
        network(inputs_for(network))
