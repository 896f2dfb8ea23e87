"""The keys under `data`, `features` and `dataset`."""

from dataclasses import dataclass, replace

from xdeepfm.configs.schema.lookups import Aggregate, Join
from xdeepfm.configs.schema.option import option

ENCODINGS = ("interpolated", "scaled", "log", "quantile", "log_squared", "edges")
TIME_PARTS = ("hour", "weekday", "weekend", "day", "month", "year", "minute", "hour_of_week")
CATALOG_FORMAT = "table"  # its rows are read by Spark, and not from files that we list
MAX_FIELDS = 2_000
MAX_VECTOR = 8_192
MAX_SEQUENCE = 1_000
MAX_ROWS = 2**31 - 3  # ids are int32, and two are reserved


@dataclass
class Split:
    by: str | None = option(
        None,
        "How missing splits are cut from `data.train`. Null is `time` if there is a `data.time` "
        "and `column` names no other, or else `hash`.",
        choices=("hash", "time"),
    )
    column: str | None = option(
        None,
        "The time column, or for `hash` a column whose values each stay in one split. Null "
        "takes `data.time`, or hashes `data.group`, or else the row's position.",
    )
    whole_groups: bool | None = option(
        None, "Whether each `data.group` stays in one split. Null is true if there is a group."
    )
    format: str | None = option(None, "The time column's `strptime` format, if it is ambiguous.")
    valid: float = option(0.1, "Share cut off when `data.valid` is null.", above=0, below=1)
    test: float = option(0.1, "Share cut off when `data.test` is null.", least=0, below=1)
    seed: int = option(
        0, "Seeds the split, the down-sampling and the shuffle.", least=0, below=2**63
    )


@dataclass
class Data:
    format: str = option(
        "csv", "Text formats may be compressed. With `table`, sources are names in Spark's catalog."
    )
    train: list[str] | None = option(None, "A file, folder, glob or table, or a list of them.")
    valid: list[str] | None = option(None, "As `train`. Null splits it off `train`.")
    test: list[str] | None = option(None, "As `train`. Null splits it off `train`.")
    sql: str | None = option(
        None,
        "A Spark SQL query that makes the rows. In it, `log` is what `train` (or `valid`) names.",
    )
    label: str = option("label", "The label column.")
    positive: list[str] | None = option(
        None, "Label values that mean a click. Null takes 1, true and yes."
    )
    negative: list[str] | None = option(
        None,
        "Label values that mean no click. Null takes 0, -1, false and no, or the one value that "
        "is not in `positive`.",
    )
    threshold: float | None = option(None, "A numeric label at or above this is positive.")
    weight: str | None = option(None, "A column of sample weights, for the loss and the metrics.")
    group: str | None = option(
        None, "A column, such as the request, whose rows are ranked together."
    )
    ids: list[str] = option([], "Columns that `predict` copies to its result.")
    separator: str | None = option(
        None, "Between CSV columns. It is tried before the usual ones. `\\s+` is any run of spaces."
    )
    columns: list[str] | None = option(None, "Column names, for CSV files with no header.")
    quoted: bool = option(True, 'Whether `"` quotes CSV values. If false it is plain text.')
    encoding: str = option("utf-8", "The encoding of text files.")
    decimal: str | None = option(
        None,
        "The decimal mark. Null reads a point, and rejects numbers that a comma makes ambiguous.",
        choices=(".", ","),
    )
    missing: list[str] = option([], "Values that mean missing, besides the empty one.")
    max_rejected: float = option(
        0.01,
        "The job fails if a larger share of a split's rows, or of a class's, cannot be read.",
        least=0,
        most=1,
    )
    keep_negatives: float = option(
        1.0,
        "Share of negative training rows kept. Probabilities are corrected for it.",
        above=0,
        most=1,
    )
    split: Split = option(Split(), "")
    generate: int | None = option(
        None,
        "Write a generated click log of this many rows to `OUTPUT/generated` first.",
        least=100,
    )
    time: str | None = option(None, "The column that says when each row happened.")
    time_format: str | None = option(None, "Its format, if needed. See `features.NAME.format`.")
    refresh: str | None = option(
        None, "How often serving's lookups are brought up to date. Null is `1h` for aggregates."
    )
    label_delay: str = option("0", "How long after a row's time its label is known, as in `30m`.")
    backfill: str = option("7d", "How long before the lookups' time rows can still be scored.")
    joins: dict[str, Join] = option({}, "")
    aggregates: dict[str, Aggregate] = option({}, "")

    @property
    def in_catalog(self) -> bool:
        return self.format == CATALOG_FORMAT

    @property
    def has_lookups(self) -> bool:
        return bool(self.joins or self.aggregates)

    @property
    def cuts_splits(self) -> bool:
        """Whether any rows of `train` are held out."""
        return not (self.valid and (self.test or not self.split.test))

    @property
    def effective_split(self) -> Split:
        """`split`, with what follows from the time and the group in place of its nulls."""
        split = self.split
        by_time = self.cuts_splits and self.time and split.column in (None, self.time)
        whole_groups = self.cuts_splits and bool(self.group) and split.whole_groups is not False
        by = split.by or ("time" if by_time else "hash")
        return replace(split, by=by, whole_groups=whole_groups)

    @property
    def split_column(self) -> str | None:
        return self.split.column or (self.time if self.effective_split.by == "time" else None)

    def lookup_columns(self) -> dict[str, str]:
        """Those that the joins and the aggregates read, each with a key that asks for it."""
        columns: dict[str, str] = {}
        for name, join in self.joins.items():
            columns |= dict.fromkeys(join.key or [], f"data.joins.{name}.key")
        for name, aggregate in self.aggregates.items():
            named = [*(aggregate.by or []), aggregate.of, aggregate.where]
            columns |= dict.fromkeys(filter(None, named), f"data.aggregates.{name}")
        if self.time and (self.aggregates or any(join.as_of for join in self.joins.values())):
            columns[self.time] = "data.time"
        return columns


@dataclass
class Feature:
    kind: str = option("categorical", "What the column holds.")
    column: str | None = option(None, "The column to read. Null takes the feature's name.")
    missing: list[str] = option([], "Values that mean missing here, besides `data.missing`.")
    exact: bool | None = option(
        None,
        "Whether `8` and `8.0`, or `true` and `True`, are two values. Null takes them for one, "
        "unless a training file has both.",
    )
    min_count: int | None = option(None, "Overrides `dataset.min_count`.", least=1)
    max_size: int | None = option(None, "Overrides `dataset.max_size`.", least=1, most=MAX_ROWS)
    hash_buckets: int | None = option(
        None,
        "Hash values to this many rows and keep no vocabulary. Crosses are always hashed, by "
        "default to 100,000.",
        least=1,
        most=MAX_ROWS,
    )
    share: str | None = option(None, "Use this other feature's vocabulary and embedding table.")
    vectors: str | None = option(None, "A file of pretrained embeddings.")
    separator: str = option(
        "|", "Between the values in a text cell. If no training cell has `|`, it is detected."
    )
    weight_separator: str | None = option(None, "Between a value and its weight, as in `a:0.5`.")
    pooling: str = option("sum", "How the values' vectors combine.", choices=("sum", "mean"))
    max_length: int | None = option(
        None,
        "The most values kept. For a sequence, null is its aggregate's `length`, or 50.",
        least=1,
    )
    keep: str = option("first", "Which values `max_length` keeps.", choices=("first", "last"))
    target: str | None = option(None, "The feature that a sequence's values are compared with.")
    encoding: str = option("interpolated", "How a number becomes a vector.", choices=ENCODINGS)
    buckets: int = option(16, "Quantiles, for `quantile` and `interpolated`.", least=2, most=1024)
    edges: list[float] | None = option(None, "Increasing bucket edges, for `encoding: edges`.")
    length: int | None = option(
        None, "The numbers in a vector. Null takes that of most rows.", least=1, most=MAX_VECTOR
    )
    part: str = option("hour", "The part of the time that is used.", choices=TIME_PARTS)
    format: str | None = option(
        None,
        "For an ambiguous time: a `strptime` format, `excel`, `unix`, or with its unit `unix_s`, "
        "`unix_ms`, `unix_us` or `unix_ns`.",
    )
    of: list[str] | None = option(None, "The features that are crossed.")
    legacy: bool = option(
        False,
        "Reads cells as releases up to c87a59b did. It is set for the features of what they "
        "stored, so that those keep their scores.",
    )


@dataclass
class Dataset:
    url: str | None = option(None, "Where the encoded rows live. Null is `OUTPUT/dataset`.")
    min_count: int = option(2, "A value seen less often in training is unknown.", least=1)
    max_size: int = option(
        MAX_ROWS, "A vocabulary keeps this many of its commonest values.", least=1, most=MAX_ROWS
    )
    shard_rows: int = option(1_000_000, "The most rows aimed at for a Parquet shard.", least=1)
