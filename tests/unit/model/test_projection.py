"""A network with tables of several widths, against a plain one that is given projected vectors."""

from dataclasses import replace

import pytest
import torch

from xdeepfm.configs.models import MODELS
from xdeepfm.configs.schema import Cin, Dnn, Model
from xdeepfm.model.fields import DENSE, Field
from xdeepfm.model.registry import network_class

D = 4
FIELDS = [
    Field("history", "item", 9, sequence=3, target="item", dim=2),
    Field("user", "user", 5, dim=7),
    Field("city", "city", 5, dim=D),
    Field("item", "item", 9, dim=2),
    Field("price", "price", 4, numeric=True, dim=2),
    Field("image", "image", 2, projected=2),
    Field("shop", "shop", 5, dim=1),
]


def build(name, fields):
    torch.manual_seed(0)
    config = Model(name, D, dnn=Dnn(layers=[5]), cin=Cin(layers=[3, 2]))
    return network_class(name)(config, fields).double().eval()


@pytest.mark.parametrize("name", [name for name, spec in MODELS.items() if spec.embeddings])
def test_the_towers_read_each_vector_times_its_tables_matrix(name):
    network, plain = build(name, FIELDS), build(name, [replace(f, dim=None) for f in FIELDS])
    for parameter in network.table_projections.parameters():
        torch.nn.init.normal_(parameter)
    inputs = {DENSE: torch.full((3, sum(network.dense_widths.values())), 2.0).double()}
    by_bag = {}
    for key, group in network.groups.items():
        inputs[key] = torch.randn(3, len(group.bags()), group.width).double()
        for at, (bag, field) in enumerate(group.bags().items()):
            vectors = inputs[key][:, at]
            if key not in plain.groups:
                table = field.table if group.shared else field.name
                weight = network.table_projections[group.feeds].by_table[table].weight
                matrix = weight / weight.norm() * min(field.dim, D) ** 0.5
                vectors = torch.cat([each @ matrix for each in vectors.split(field.dim, 1)], 1)
            by_bag[group.feeds, bag] = vectors
    projected = {
        key: torch.stack([by_bag[key, bag] for bag in group.bags()], 1)
        for key, group in plain.groups.items()
    }
    torch.testing.assert_close(network(inputs), plain(projected | {DENSE: inputs[DENSE]}))


def test_tables_are_grouped_by_width_and_first_order_weights_keep_theirs():
    groups = build("fm", FIELDS).groups
    assert {key: (group.width, *group.tables()) for key, group in groups.items()} == {
        "wide": (1, *(field.name for field in FIELDS)),
        "deep2": (2, "item", "price"),
        "deep7": (7, "user"),
        "deep": (D, "city", "image"),
        "deep1": (1, "shop"),
    }
    assert build("ffm", FIELDS).groups["field_aware2"].width == 2 * (len(FIELDS) - 1)


def test_the_models_own_width_needs_no_projection():
    network = build("fm", [replace(field, dim=D) for field in FIELDS])
    assert list(network.groups) == ["wide", "deep"] and not network.table_projections
