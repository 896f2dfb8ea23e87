"""Refuses options that contradict each other, before any work starts.

The type and the limits of each single key are checked in validation.py. Options that depend on a
feature's kind or on a file format are checked by that kind or format.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.models import model_spec
from xdeepfm.configs.schema import (
    MAX_FIELDS,
    RANKING_METRICS,
    Data,
    Feature,
    Gate,
    Model,
    Source,
    Tower,
    Train,
)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(value: str, key: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key} cannot be {value!r}. {nearest(str(value), choices)}")


def require_defaults(section: Any, keys: Iterable[str], prefix: str, reason: str) -> None:
    """Refuses any of these keys that is not at its default. `reason` completes the message."""
    default = type(section)()
    for key in sorted(keys):
        require(getattr(section, key) == getattr(default, key), f"{prefix}.{key} {reason}.")


def require_features(names: list[str], key: str, features: Collection[str]) -> None:
    for name in names:
        if name not in features:
            raise UserError(f"{key}: {name!r} is not a feature. {nearest(name, features)}")
    require(len(set(names)) == len(names), f"{key} names a feature twice.")


def check_feature_count(count: int) -> None:
    require(count > 0, "features is empty. `xdeepfm init FILE --label COLUMN` writes a config.")
    require(count <= MAX_FIELDS, f"There are {count:,} features; the limit is {MAX_FIELDS:,}.")


def check_source(source: Source, key: str) -> None:
    """Checks how the log or a side table is read. `key` is the section's name, for messages."""
    require(source.separator != "", f"{key}.separator is empty.")
    try:
        "".encode(source.encoding)
    except LookupError:
        raise UserError(f"{key}.encoding: {source.encoding!r} is not a known encoding.") from None
    if source.sql is not None:
        reads_log = re.search(r"\blog\b", source.sql, re.IGNORECASE) is not None
        require(reads_log, f"{key}.sql must read from `log`, as in SELECT * FROM log WHERE ...")


def check_data(data: Data) -> None:
    if data.threshold is not None:
        reason = "cannot be used with data.threshold"
        require_defaults(data, ["positive", "negative"], "data", reason)
    both = set(data.positive or []) & set(data.negative or [])
    require(not both, f"data.positive and data.negative both hold {sorted(both)}.")
    require("probability" not in data.ids, "data.ids cannot hold `probability`: predict writes it.")
    check_source(data, "data")
    _check_split(data)


def check_position(data: Data, read: Mapping[str, str]) -> None:
    """Refuses other uses of the position. `read` maps the features' and tasks' columns to keys."""
    if data.position is None:
        return
    require(data.position != "", "data.position is empty. Name a column, or leave it out.")
    roles = {"label": data.label, "weight": data.weight, "group": data.group, "time": data.time}
    keys = [f"data.{key}" for key, column in roles.items() if column == data.position]
    keys += [read[data.position]] if data.position in read else []
    for name, join in data.joins.items():
        keys += [f"data.joins.{name}.key"] if data.position in (join.key or []) else []
    for name, aggregate in data.aggregates.items():
        keys += [f"data.aggregates.{name}.by"] if data.position in (aggregate.by or []) else []
    require(
        not keys,
        f"data.position is the column {data.position!r}, so {' and '.join(keys)} cannot read it: "
        "the model learns the position's effect apart from the row's, and scores without it. "
        "Remove one or the other.",
    )


def _check_split(data: Data) -> None:
    split = data.effective_split
    if data.valid and data.test:
        unused = "is unused: all splits are given"
        require(split.by != "time", f"data.split.by {unused}.")
        require_defaults(split, ["column", "valid", "test"], "data.split", unused)
    if data.split.whole_groups:
        require(data.group is not None, "data.split.whole_groups needs data.group.")
    if split.by == "time":
        needs = "data.split.by=time needs data.split.column or data.time."
        require(data.split_column is not None, needs)
    else:
        require_defaults(split, ["format"], "data.split", "applies only to a split by time")
    require(split.valid + split.test < 1, "data.split.valid and test leave no rows to train on.")


def check_model(model: Model, features: Mapping[str, Feature]) -> None:
    model_spec(model.name)
    _check_widths(model, features)
    for name, tower in vars(model).items():
        if isinstance(tower, Tower) and tower.fields is not None:
            require(bool(tower.fields), f"model.{name}.fields is empty.")
            require_features(tower.fields, f"model.{name}.fields", features)
    require(0 < len(model.cin.layers) <= 32, "model.cin.layers needs 1 to 32 layers.")
    mlps = {
        "dnn.layers": model.dnn.layers,
        "second_dnn.layers": model.second_dnn.layers,
        "experts.layers": model.experts.layers,
        "experts.tower": model.experts.tower,
        "bottom": model.bottom,
        "fusion.gate": model.fusion.gate,
    }
    for key, layers in mlps.items():
        require(0 < len(layers) <= 64, f"model.{key} needs 1 to 64 layers.")
    for key in ("context", "second_context"):
        require_features(getattr(model.fusion, key), f"model.fusion.{key}", features)
    outputs = model.dnn.layers[-1], model.second_dnn.layers[-1]
    require(
        not any(units % model.fusion.heads for units in outputs),
        f"model.fusion.heads must divide both streams' last layers, of {outputs[0]} and "
        f"{outputs[1]} units.",
    )
    if not model.trees.keep_features:
        require_defaults(model.linear, ["fields"], "model.linear", "needs trees.keep_features")
    odd = model.cin.split_half and any(size % 2 for size in model.cin.layers[:-1])
    require(not odd, "model.cin.split_half needs an even size for every layer but the last.")


def _check_widths(model: Model, features: Mapping[str, Feature]) -> None:
    for name, feature in features.items():
        if feature.dim is None:
            continue
        key = f"features.{name}.dim"
        require(
            model_spec(model.name).embeddings,
            f"{key} has no use: {model.name} has no embeddings. Set it to null.",
        )
        require(
            feature.kind != "vector",
            f"{key} does not apply to a vector feature, whose numbers are projected to model.dim. "
            "Its `length` says how many there are.",
        )
        if other := feature.target or feature.share:
            owner = features[other].share or other
            raise UserError(f"{key} belongs on {owner!r}, which owns the table.")


def check_sharing(model: Model, has_tasks: bool) -> None:
    if model.sharing == "shared":
        require_defaults(model.experts, vars(model.experts), "model.experts", "needs mmoe or ple")
        return
    require(
        model_spec(model.name).hidden,
        f"model.sharing={model.sharing} needs a hidden vector, and {model.name} has none. Use "
        "model.sharing=shared, or a model with a deep tower.",
    )
    require(has_tasks, f"model.sharing={model.sharing} needs `tasks` to share between.")
    if model.sharing == "mmoe":
        require_defaults(model.experts, ["own", "levels"], "model.experts", "applies only to ple")


def check_ranking(data: Data, train: Train, gate: Gate) -> None:
    if data.group is None:
        require(
            not train.ranking_loss,
            "train.ranking_loss needs data.group, the column that says which rows are ranked "
            "together.",
        )
        monitor = train.monitor
        require(monitor not in RANKING_METRICS, f"train.monitor={monitor} needs data.group.")
        require_defaults(gate, RANKING_METRICS, "retrain.gate", "needs data.group")


def check_training(train: Train, owners: Mapping[str, str]) -> None:
    """Checks `train`. `owners` maps each feature to the feature whose embedding table it uses."""
    require_features(list(train.wide.features), "train.wide.features", owners)
    by_table = {"table_sharding": [*train.table_sharding], "deep.features": [*train.deep.features]}
    for key, named in by_table.items():
        require_features(named, f"train.{key}", owners)
        for name in named:
            require(
                owners[name] == name,
                f"train.{key}.{name} belongs on {owners[name]!r}, which owns the table.",
            )
    _check_table_overrides(train)
    for part, tables in (("deep", train.deep), ("wide", train.wide)):
        if tables.optimizer != "ftrl":
            require_defaults(tables, ["l1"], f"train.{part}", "applies only to ftrl")
        if tables.optimizer == "adam":
            require_defaults(train, ["table_dtype"], "train", "cannot be used with adam tables")
        if tables.optimizer == "sgd":
            require_defaults(tables, ["eps"], f"train.{part}", "does not apply to sgd")
        if train.host_cache and (
            tables.l2 != 0 or tables.optimizer in ("ftrl", "adam") or train.average
        ):
            raise UserError(
                "train.host_cache allows only FBGEMM's own updates: set train.deep.l2=0, "
                "train.wide.l2=0 and train.average=0, and do not use ftrl or adam."
            )
    pinned = {train.sharding, *train.table_sharding.values()}
    if "data_parallel" in pinned:
        reason = "cannot be used with data_parallel tables"
        require_defaults(train, ["table_dtype", "host_cache"], "train", reason)
    if "column_wise" in pinned and train.deep.optimizer == "rowwise_adagrad":
        raise UserError(
            "column_wise sharding would change what rowwise_adagrad computes. Use adagrad."
        )


def _check_table_overrides(train: Train) -> None:
    if train.vectors.frozen:
        reason = "does not apply to frozen vectors"
        require_defaults(train.vectors, ["lr_factor", "l2"], "train.vectors", reason)
    if train.host_cache:
        reason = "cannot be used with train.host_cache"
        require_defaults(train.vectors, vars(train.vectors), "train.vectors", reason)
    for part, tables in (("deep", train.deep), ("wide", train.wide)):
        for name, rates in tables.features.items():
            key = f"train.{part}.features.{name}"
            require(not train.host_cache, f"{key} cannot be used with train.host_cache.")
            if rates.frozen:
                require_defaults(rates, ["lr", "l2"], key, "does not apply to a frozen table")
