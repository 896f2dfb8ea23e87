"""Each network against its paper's formula, written out in loops for one row."""

from itertools import combinations

import pytest
import torch

from xdeepfm.configs.models import MODELS
from xdeepfm.configs.schema import (
    Attention,
    Cin,
    Cross,
    Dnn,
    Fusion,
    Model,
    Quadratic,
    SelfAttention,
    Tower,
    Train,
    Trees,
)
from xdeepfm.model.fields import DENSE, Field
from xdeepfm.model.registry import network_class

D = 3
FIELDS = [
    Field("a", "a", 5),
    Field("b", "a", 5),
    Field("c", "c", 4, numeric=True),
    Field("x", "x", 3, numeric=True, continuous=True),
    Field("ab", "ab", 9, cross=True),
]
PLAIN = ["a", "b", "c", "x"]


class Row:
    """One row's inputs, by field name."""

    def __init__(self, network, inputs, at):
        self.net, self.dense = (
            network,
            dict(zip(network.dense_fields, inputs[DENSE][at], strict=False)),
        )
        self.groups = {
            name: {field.name: inputs[name][at, i] for i, field in enumerate(group.fields)}
            for name, group in network.groups.items()
        }
        self.v = self.groups.get("deep")

    def linear(self, names=(*PLAIN, "ab")):
        return sum(self.groups["wide"][name][0] for name in names)

    def stacked(self, names=PLAIN):
        return torch.cat([self.v[name] for name in names])

    def products(self, names=PLAIN):
        return [self.v[i] * self.v[j] for i, j in combinations(names, 2)]

    def field_aware(self, names=PLAIN):
        rows = self.groups["field_aware"]

        def vector(own, other):
            return rows[own].view(-1, D)[[name for name in rows if name != own].index(other)]

        return [vector(i, j) * vector(j, i) for i, j in combinations(names, 2)]

    def mlp(self, x):
        return self.net.dnn[-1].weight[0] @ self.layers([*self.net.dnn][:-1], x)

    def layers(self, modules, x):
        for layer in (each for each in modules if isinstance(each, torch.nn.Linear)):
            x = torch.stack(
                [
                    (weights @ x + bias).relu()
                    for weights, bias in zip(layer.weight, layer.bias, strict=True)
                ]
            )
        return x

    def cin(self, names=PLAIN):
        x0 = below = [self.v[name] for name in names]
        pooled = []
        for weight in self.net.cin.weights:
            below = [
                sum(w[i, j] * u * v for i, u in enumerate(below) for j, v in enumerate(x0))
                for w in weight
            ]
            pooled += [feature_map.sum() for feature_map in below]
        return self.net.cin.head @ torch.stack(pooled)

    def pnn(self, inner, outer):
        signals = [self.stacked()]
        if inner:
            signals.append(torch.stack([product.sum() for product in self.products()]))
        if outer:
            signals.append(
                sum(torch.outer(u, v) for u in self.v.values() for v in self.v.values()).flatten()
            )
        return self.mlp(torch.cat(signals))

    def afm(self):
        first, _, h = self.net.attention
        scores = [
            (h.weight[0] @ (first.weight @ product + first.bias).relu()).exp()
            for product in self.products()
        ]
        return self.net.p @ sum(
            score / sum(scores) * product
            for score, product in zip(scores, self.products(), strict=True)
        )

    def dcn(self, matrix, alone=False):
        x = x0 = torch.cat([self.stacked("abc"), torch.stack([self.dense["c"], self.dense["x"]])])
        for w, b in zip(self.net.w, self.net.b, strict=True):
            x = x0 * (w.weight @ x + b) + x if matrix else torch.outer(x0, x) @ w.weight[0] + b + x
        return self.net.head.weight[0] @ x + (0 if alone else self.mlp(x0))

    def dlrm(self):
        dense = self.layers(self.net.bottom, torch.stack([self.dense["c"], self.dense["x"]]))
        vectors = [dense, *(self.v[name] for name in "abc")]
        return self.mlp(
            torch.cat([dense, torch.stack([u @ v for u, v in combinations(vectors, 2)])])
        )

    def autoint(self):
        e = [self.v[name] for name in PLAIN]
        for layer in self.net.layers:
            parts = (each.weight.chunk(2) for each in (layer.query, layer.key, layer.value))
            heads, updated = list(zip(*parts, strict=True)), []
            for own in e:
                attended = []
                for query, key, value in heads:
                    scores = [((query @ own) @ (key @ other)).exp() for other in e]
                    attended.append(
                        sum(
                            s / sum(scores) * value @ other
                            for s, other in zip(scores, e, strict=True)
                        )
                    )
                updated.append((torch.cat(attended) + layer.residual.weight @ own).relu())
            e = updated
        return self.net.head.weight[0] @ torch.cat(e) + self.mlp(self.stacked())

    def final_mlp(self):
        logit, outputs = 0, []
        net = self.net
        for stream, context in (
            (net.first, self.stacked("ca")),
            (net.second, net.second.learned[0]),
        ):
            hidden, last = stream.gate
            gate = 2 * (last.weight @ self.layers(hidden, context) + last.bias).sigmoid()
            outputs.append(self.layers([*stream.mlp][:-1], gate * self.stacked()))
            logit = logit + stream.mlp[-1].weight[0] @ outputs[-1]
        first, second = (output.chunk(2) for output in outputs)
        return logit + sum(u @ w @ v for u, w, v in zip(first, net.w, second, strict=True))

    def qnn(self, names):
        x, (*layers, head) = self.stacked(names), self.net.quadratic
        for layer in layers:
            x = x + sum(x * gate for gate in self.layers(layer.gates, x).split(len(x)))
        return head[0].weight[0] @ x


CASES = [
    ("lr", {}, lambda r: r.linear()),
    (
        "gbdt_lr",
        {"trees": Trees(count=2)},
        lambda r: r.linear() + r.linear(["tree 0", "tree 1"]) / 2,
    ),
    ("gbdt_lr", {"trees": Trees(count=1, keep_features=False)}, lambda r: r.linear(["tree 0"])),
    ("cross", {}, lambda r: r.dcn(False, alone=True)),
    ("dlrm", {"bottom": [7]}, lambda r: r.dlrm()),
    (
        "dlrm",
        {"dnn": Dnn(["a", "b"], [4])},
        lambda r: r.mlp((r.v["a"] @ r.v["b"])[None]),
    ),
    ("autoint", {"self_attention": SelfAttention(heads=2, units=3)}, lambda r: r.autoint()),
    (
        "final_mlp",
        {
            "dnn": Dnn(layers=[6]),
            "second_dnn": Dnn(layers=[5, 4]),
            "fusion": Fusion([7], ["c", "a"], [], 2),
        },
        lambda r: r.final_mlp(),
    ),
    ("qnn", {}, lambda r: r.linear() + r.qnn(PLAIN)),
    ("qnn", {"quadratic": Quadratic(["x", "a"], 2, 3)}, lambda r: r.linear() + r.qnn("xa")),
    ("fm", {}, lambda r: r.linear() + sum(r.products()).sum()),
    ("ffm", {}, lambda r: r.linear() + sum(r.field_aware()).sum()),
    ("dnn", {}, lambda r: r.mlp(r.stacked())),
    (
        "fnn",
        {},
        lambda r: r.mlp(
            torch.cat([part for name in PLAIN for part in (r.groups["wide"][name], r.v[name])])
        ),
    ),
    ("pnn", {}, lambda r: r.pnn(True, False)),
    ("pnn", {"product": "outer"}, lambda r: r.pnn(False, True)),
    ("pnn", {"product": "both"}, lambda r: r.pnn(True, True)),
    ("wide_deep", {}, lambda r: r.linear() + r.mlp(r.stacked())),
    ("deepfm", {}, lambda r: r.linear() + sum(r.products()).sum() + r.mlp(r.stacked())),
    ("nfm", {}, lambda r: r.linear() + r.mlp(sum(r.products()))),
    ("afm", {"attention": Attention(units=4)}, lambda r: r.linear() + r.afm()),
    ("dcn", {}, lambda r: r.dcn(False)),
    ("dcn", {"cross": Cross(matrix=True)}, lambda r: r.dcn(True)),
    ("neural_ffm", {}, lambda r: r.linear() + r.mlp(torch.cat(r.field_aware()))),
    (
        "deep_ffm",
        {},
        lambda r: r.linear() + sum(r.field_aware()).sum() + r.mlp(torch.cat(r.field_aware())),
    ),
    (
        "deep_ffm",
        {"fm": Tower(["a", "b"])},
        lambda r: r.linear() + sum(r.field_aware("ab")).sum() + r.mlp(torch.cat(r.field_aware())),
    ),
    ("cin", {}, lambda r: r.cin()),
    ("xdeepfm", {}, lambda r: r.linear() + r.cin() + r.mlp(r.stacked())),
    (
        "xdeepfm",
        {"linear": Tower(["ab"]), "cin": Cin(["x", "a"], [2]), "dnn": Dnn(["c", "a", "ab"], [4])},
        lambda r: r.linear(["ab"]) + r.cin("xa") + r.mlp(r.stacked(["c", "a", "ab"])),
    ),
]


def test_every_network_is_covered():
    assert {name for name, _, _ in CASES} == set(MODELS)


@pytest.mark.parametrize(("name", "options", "formula"), CASES, ids=[case[0] for case in CASES])
def test_the_output_is_the_papers(name, options, formula):
    torch.manual_seed(0)
    config = Model(name, D, **{"dnn": Dnn(layers=[6, 5]), "cin": Cin(layers=[3, 2, 2]), **options})
    network = network_class(name)(config, FIELDS).double().eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    inputs = {
        key: torch.randn(4, len(group.fields), group.width).double()
        for key, group in network.groups.items()
    }
    inputs[DENSE] = torch.randn(4, 2).double()
    expected = [network.bias[0] + formula(Row(network, inputs, at)) for at in range(4)]
    torch.testing.assert_close(network(inputs), torch.stack(expected))


def test_each_of_afms_units_starts_on_for_some_pairs_and_off_for_others():
    network = network_class("afm")(Model(), FIELDS)
    products = network.pairs(torch.randn(100, 4, 10) * Train().deep.init)
    share_on = (network.attention[0](products) > 0).float().mean((0, 1))
    assert share_on.min() > 0.3 and share_on.max() < 0.7


def test_shared_fields_share_vectors_but_not_first_order_weights():
    groups = network_class("fm")(Model(), FIELDS).groups
    assert list(groups["deep"].tables()) == ["a", "c", "x"]
    assert list(groups["wide"].tables()) == ["a", "b", "c", "x", "ab"]


def test_embedding_dropout_acts_only_in_training():
    network = network_class("fm")(Model(dim=D, embedding_dropout=0.5), FIELDS)
    inputs = {"wide": torch.ones(50, 5, 1), "deep": torch.ones(50, 4, D)}
    assert network.train()(inputs).std() > 0 and network.eval()(inputs).std() == 0
