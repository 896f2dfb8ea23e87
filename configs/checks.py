"""Refuses values out of range and options that contradict each other, before any work starts."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import MAX_FIELDS, Config, Data, Feature, Tower

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_VOCABULARY = {"min_count", "max_size"}
_TABLE = _VOCABULARY | {"hash_buckets", "vectors"}
_LIST = {"separator", "weight_separator", "pooling", "max_length", "keep"}
FEATURE_KEYS = {
    "categorical": {"column", "share"} | _TABLE,
    "multi": {"column", "share"} | _TABLE | _LIST,
    "numeric": {"column", "encoding", "buckets", "edges"} | _VOCABULARY,
    "time": {"column", "part", "format"} | _VOCABULARY,
    "cross": {"of", "hash_buckets"},
}
_ENCODING_KEYS = {
    "interpolated": {"buckets"},
    "quantile": {"buckets"},
    "edges": {"edges"},
    "log_squared": _VOCABULARY,
}


def check(config: Config) -> None:
    _check_limits(config, "")
    _require(bool(config.output.strip()), "output is empty. Name a folder for the run.")
    check_data(config.data)
    count = len(config.features)
    _require(count > 0, "features is empty. `xdeepfm init FILE --label COLUMN` writes a config.")
    _require(count <= MAX_FIELDS, f"There are {count:,} features; the limit is {MAX_FIELDS:,}.")
    for name, feature in config.features.items():
        _check_feature(name, feature, config)
    _check_model(config)
    _check_training(config)
    _check_slices(config)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def _check_limits(value: Any, key: str, limits: Mapping[str, Any] | None = None) -> None:
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            _check_limits(
                getattr(value, field.name), f"{key}.{field.name}".lstrip("."), field.metadata
            )
    elif isinstance(value, dict):
        for name, item in value.items():
            _check_limits(item, f"{key}.{name}", limits)
    elif isinstance(value, list):
        for item in value:
            _check_limits(item, key, limits)
    elif value is not None and limits:
        _require(not isinstance(value, float) or math.isfinite(value), f"{key} must be finite.")
        if value not in (choices := limits.get("choices", [value])):
            raise UserError(f"{key} cannot be {value!r}. {nearest(value, choices)}")
        for name, (holds, words) in _BOUNDS.items():
            if name in limits and not holds(value, limits[name]):
                raise UserError(f"{key} must be {words} {limits[name]}, not {value}.")


def _refuse(section: Any, keys: Iterable[str], prefix: str, reason: str) -> None:
    """Refuses any of these keys that is not at its default."""
    default = type(section)()
    for key in sorted(keys):
        _require(getattr(section, key) == getattr(default, key), f"{prefix}.{key} {reason}.")


def _check_names(names: list[str], key: str, config: Config) -> None:
    for name in names:
        if name not in config.features:
            raise UserError(f"{key}: {name!r} is not a feature. {nearest(name, config.features)}")
    _require(len(set(names)) == len(names), f"{key} names a feature twice.")


def check_data(data: Data) -> None:
    if data.format != "csv":
        _refuse(data, ["separator", "columns", "quoted", "decimal"], "data", "applies only to csv")
    if data.format == "parquet":
        _refuse(data, ["encoding"], "data", "does not apply to parquet")
    if data.threshold is not None:
        _refuse(data, ["positive", "negative"], "data", "cannot be used with data.threshold")
    both = set(data.positive or []) & set(data.negative or [])
    _require(not both, f"data.positive and data.negative both hold {sorted(both)}.")
    _require(data.separator != "", "data.separator is empty.")
    _require(
        "probability" not in data.ids, "data.ids cannot hold `probability`: predict writes it."
    )
    try:
        "".encode(data.encoding)
    except LookupError:
        raise UserError(f"data.encoding: {data.encoding!r} is not a known encoding.") from None
    split = data.split
    if data.valid and data.test:
        _refuse(
            split,
            ["by", "column", "valid", "test"],
            "data.split",
            "is unused: all splits are given",
        )
    if split.by == "time":
        _require(split.column is not None, "data.split.by=time needs data.split.column.")
    else:
        _refuse(split, ["format"], "data.split", "applies only to a split by time")
    _require(split.valid + split.test < 1, "data.split.valid and test leave no rows to train on.")


def _check_feature(name: str, feature: Feature, config: Config) -> None:
    key = f"features.{name}"
    others = (
        {field.name for field in dataclasses.fields(Feature)}
        - {"kind"}
        - FEATURE_KEYS[feature.kind]
    )
    _refuse(feature, others, key, f"does not apply to a {feature.kind} feature")
    _require((feature.column or name) != config.data.label, f"{key} reads the label column.")
    _require(
        "" not in (feature.separator, feature.weight_separator), f"{key} has an empty separator."
    )
    if feature.max_length is None:
        _refuse(feature, ["keep"], key, "needs max_length")
    if feature.hash_buckets:
        _refuse(feature, _VOCABULARY | {"vectors"}, key, "does not apply to a hashed feature")
    if feature.kind == "numeric":
        unused = ({"buckets", "edges"} | _VOCABULARY) - _ENCODING_KEYS.get(feature.encoding, set())
        _refuse(feature, unused, key, f"does not apply to encoding {feature.encoding!r}")
        edges = feature.edges or []
        _require(feature.encoding != "edges" or bool(edges), f"{key}.edges is needed.")
        _require(all(a < b for a, b in itertools.pairwise(edges)), f"{key}.edges must increase.")
    if feature.kind == "cross":
        parts = feature.of or []
        _require(len(parts) >= 2, f"{key}.of must name two or more features.")
        _check_names(parts, f"{key}.of", config)
        nested = any(config.features[part].kind == "cross" for part in parts)
        _require(not nested, f"{key}.of names a cross. List that cross's own features instead.")
    if feature.share:
        _check_names([feature.share], f"{key}.share", config)
        owner = config.features[feature.share]
        _require(
            owner.kind in ("categorical", "multi") and not owner.share,
            f"{key}.share must name a categorical or multi feature with a table of its own.",
        )
        _refuse(feature, _TABLE, key, f"belongs on {feature.share!r}, which owns the table")


def _check_model(config: Config) -> None:
    for name, tower in vars(config.model).items():
        if isinstance(tower, Tower) and tower.fields is not None:
            _require(bool(tower.fields), f"model.{name}.fields is empty.")
            _check_names(tower.fields, f"model.{name}.fields", config)
    cin = config.model.cin
    _require(0 < len(cin.layers) <= 32, "model.cin.layers needs 1 to 32 layers.")
    _require(0 < len(config.model.dnn.layers) <= 64, "model.dnn.layers needs 1 to 64 layers.")
    odd = cin.split_half and any(size % 2 for size in cin.layers[:-1])
    _require(not odd, "model.cin.split_half needs an even size for every layer but the last.")


def _check_slices(config: Config) -> None:
    _check_names(config.report.slices or [], "report.slices", config)
    for name in config.report.slices or []:
        feature = config.features[config.features[name].share or name]
        _require(
            not (feature.hash_buckets or feature.of or feature.encoding in ("scaled", "log")),
            f"report.slices: {name!r} has neither a vocabulary nor buckets to slice by.",
        )


def _check_training(config: Config) -> None:
    train = config.train
    _check_names(list(train.table_sharding), "train.table_sharding", config)
    for name in train.table_sharding:
        owner = config.features[name].share
        _require(
            not owner, f"train.table_sharding.{name} belongs on {owner!r}, which owns the table."
        )
    for part, tables in (("deep", train.deep), ("wide", train.wide)):
        if tables.optimizer != "ftrl":
            _refuse(tables, ["l1"], f"train.{part}", "applies only to ftrl")
        if tables.optimizer == "sgd":
            _refuse(tables, ["eps"], f"train.{part}", "does not apply to sgd")
        if train.host_cache and (tables.l2 != 0 or tables.optimizer == "ftrl" or train.average):
            raise UserError(
                "train.host_cache allows only FBGEMM's own updates: set train.deep.l2=0, "
                "train.wide.l2=0 and train.average=0, and do not use ftrl."
            )
    pinned = {train.sharding, *train.table_sharding.values()}
    if "data_parallel" in pinned:
        _refuse(
            train,
            ["table_dtype", "host_cache"],
            "train",
            "cannot be used with data_parallel tables",
        )
    by_column = "column_wise" in pinned
    _require(
        not (by_column and train.deep.optimizer == "rowwise_adagrad"),
        "column_wise sharding would change what rowwise_adagrad computes. Use adagrad.",
    )
