"""Writes a config without some of its features, and without all that only those features used."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import yaml

from xdeepfm.configs.loader import dump_config
from xdeepfm.configs.own_models import declared_spec
from xdeepfm.configs.schema import Config, Feature
from xdeepfm.configs.schema.model import FIELD_LISTS
from xdeepfm.configs.syntax import KeyPath, Tree, escape_references
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.plan import LookupPlan

# An entry of these sections exists even if all its keys are left at their defaults.
_NAMED_SECTIONS = {("features",), ("tasks",), ("data", "joins"), ("data", "aggregates")}


def dependencies(feature: Feature) -> list[str]:
    """Returns the features that this one is crossed from, compared with, or shares a table with."""
    return list(filter(None, [*(feature.of or []), feature.target, feature.share]))


def removable(config: Config, names: Sequence[str]) -> list[str]:
    """Returns those of the features that no remaining feature depends on, and no slice names."""
    needed = set(config.report.slices or [])
    for name, feature in config.features.items():
        if name not in names:
            needed.update(dependencies(feature))
    rest = [name for name in names if name not in needed]
    return rest if len(rest) == len(names) else removable(config, rest)


def without_features(
    config: Config, names: Collection[str], joined: Mapping[str, Sequence[str]]
) -> Config:
    """Returns the checked config without these features. `joined` has each join's columns.

    It is loaded anew from the keys that the user set, since some defaults depend on the features.
    """
    tree = dataclasses.asdict(config)
    options = ["name", *declared_spec(config.model.name).options]
    tree["model"] = {key: value for key, value in tree["model"].items() if key in options}
    train, data = tree["train"], tree["data"]
    for by_feature in (
        tree["features"],
        train["table_sharding"],
        train["deep"]["features"],
        train["wide"]["features"],
    ):
        for name in names:
            by_feature.pop(name, None)
    towers = [
        each for key, each in tree["model"].items() if isinstance(each, dict) and key != "options"
    ]
    lists = [tower.get(key) for tower in towers for key in FIELD_LISTS]
    for listed in filter(None, [*lists, train["hide_features"]]):
        listed[:] = [name for name in listed if name not in names]

    kept = [name for name in config.features if name not in names]
    wanted = {
        *Encoder(config.features).columns(kept),
        *label_columns(config.tasks),
        data["position"],
    }
    plan = LookupPlan(config.data, joined)
    for lookups, key in ((plan.aggregates, "aggregates"), (plan.joins, "joins")):
        for lookup in reversed(lookups):  # a lookup may read what an earlier one adds
            if wanted.intersection(lookup.outputs):
                wanted.update(lookup.input_columns())
            else:
                del data[key][lookup.name]
    return load_config(escape_references(_set_keys(tree, config.unset)))


def config_text(config: Config) -> str:
    """Returns YAML with the keys that the user set. As in a saved config, secrets are left out."""
    whole = dump_config(config)
    tree = _set_keys(yaml.safe_load(whole), config.unset)
    for name, feature in config.features.items():
        tree["features"][name] = {"kind": feature.kind} | tree["features"][name]
    notes = [line for line in whole.splitlines(keepends=True) if line.startswith("#")]
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, default_flow_style=None)
    return text + "".join(notes)


def _set_keys(tree: Tree, unset: Mapping[KeyPath, object], path: KeyPath = ()) -> Tree:
    """Returns a tree without the keys that still have the defaults that the loader gave them."""
    result = {}
    for key, value in tree.items():
        place = (*path, key)
        if isinstance(value, dict):
            if (inner := _set_keys(value, unset, place)) or path in _NAMED_SECTIONS:
                result[key] = inner
        elif place not in unset or unset[place] != value:
            result[key] = value
    return result
