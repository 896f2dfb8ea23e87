"""The keys under `data`: the log, its splits, its side tables and its aggregates."""

from dataclasses import dataclass, fields, replace

from xdeepfm.configs.schema.option import key_order, option

AGGREGATE_KINDS = ("count", "sum", "mean", "rate", "age", "last")
CATALOG_FORMAT = "table"  # Spark reads such a source from its catalog, so it has no files to list
MAX_LOOKUPS = 200  # joins and aggregates together


@dataclass(kw_only=True)
class Source:
    """The keys that say how rows are read. The log (`Data`) and each side table (`Join`) have them.

    `format` is declared by each subclass, because only a side table's format can be inferred.
    """

    sql: str | None = option(
        None,
        "A Spark SQL query that produces the rows. In the query, `log` stands for the files or "
        "tables that this section names.",
    )
    separator: str | None = option(
        None,
        "The separator between CSV columns. It is tried before the usual separators. `\\s+` "
        "matches any run of spaces.",
    )
    columns: list[str] | None = option(None, "The column names of CSV files that have no header.")
    quoted: bool = option(
        True, 'Whether `"` quotes CSV values. If false, `"` is an ordinary character.'
    )
    encoding: str = option("utf-8", "The character encoding of text files.")
    decimal: str | None = option(
        None,
        "The decimal mark. If null, it is a point, and numbers that a comma makes ambiguous are "
        "rejected.",
        choices=(".", ","),
    )
    missing: list[str] = option(
        [],
        "Values that count as missing, in addition to the empty string. A join's values are added "
        "to those of `data.missing`.",
    )
    time_format: str | None = option(
        None,
        "The format of the time column (`data.time`, or a join's `as_of`), if it is ambiguous. It "
        "takes the same values as `features.NAME.format`.",
    )

    def __repr__(self) -> str:
        # A side table's fingerprint hashes this text. The generated method ignores `key_order`.
        values = ", ".join(f"{key.name}={getattr(self, key.name)!r}" for key in fields(self))
        return f"{type(self).__name__}({values})"


@key_order("url format key table_key as_of time_format select prefix")
@dataclass(repr=False)
class Join(Source):
    url: list[str] | None = option(
        None, "The side table: a file, folder, glob or catalog table, or a list of them."
    )
    format: str | None = option(
        None,
        "The side table's format, as in `data.format`. If null, it is inferred from the first "
        "file, and falls back to `csv`.",
    )
    key: list[str] | None = option(None, "The log's columns that identify a row of the side table.")
    table_key: list[str] | None = option(
        None, "The side table's names for the `key` columns, if they differ from the log's."
    )
    as_of: str | None = option(
        None, "The side table's column that holds the time from which each row is valid."
    )
    select: list[str] | None = option(
        None, "The columns to add to the log. If null, all are added except the key and the time."
    )
    prefix: str = option("", "Text that is put before the name of each added column.")


@dataclass
class Aggregate:
    kind: str = option("count", "The statistic that is computed.", choices=AGGREGATE_KINDS)
    by: list[str] | None = option(None, "The columns to group by. Their values form the key.")
    of: str | None = option(
        None, "The column to sum, average or list. If null, a `rate` uses the label."
    )
    where: str | None = option(
        None, "If set, only rows in which this column is true or above 0 are counted."
    )
    window: str | None = option(
        None, "How far back the aggregate looks, such as `24h`. It is optional for `last`."
    )
    horizon: str = option(
        "30d", "`age` and `last` forget a key that has had no event for longer than this."
    )
    length: int = option(
        20, "The maximum number of values that `last` lists.", least=1, most=10_000
    )
    smoothing: float = option(
        20.0, "A `rate` starts as if it had seen this many rows at the prior rate.", above=0
    )
    delay: str | None = option(
        None,
        "How long after its time an event becomes known. If null, an aggregate that reads the "
        "label uses `data.label_delay`.",
    )


@dataclass
class Split:
    by: str | None = option(
        None,
        "How the splits that are not given are cut from `data.train`. If null, it is `time` when "
        "`data.time` is set and `column` names no other column, and otherwise `hash`.",
        choices=("hash", "time"),
    )
    column: str | None = option(
        None,
        "For a split by time, the time column. For a split by hash, a column whose values each "
        "stay in one split. If null, a split by time uses `data.time`, and a split by hash uses "
        "`data.group` or else the row's position.",
    )
    whole_groups: bool | None = option(
        None,
        "Whether all rows of a `data.group` stay in one split. If null, they do whenever "
        "`data.group` is set.",
    )
    format: str | None = option(
        None, "The `strptime` format of the time column, if it is ambiguous."
    )
    valid: float = option(
        0.1, "The share of rows held out for validation if `data.valid` is null.", above=0, below=1
    )
    test: float = option(
        0.1, "The share of rows held out for testing if `data.test` is null.", least=0, below=1
    )
    seed: int = option(
        0, "The seed for the split, the down-sampling and the shuffle.", least=0, below=2**63
    )


@key_order(
    "format train valid test sql label positive negative threshold weight group position ids "
    "separator columns quoted encoding decimal missing max_rejected keep_negatives split generate "
    "time time_format"
)
@dataclass(repr=False)
class Data(Source):
    format: str = option(
        "csv",
        "The format of the log. Text formats may be compressed. With `table`, the sources are "
        "names in Spark's catalog.",
    )
    train: list[str] | None = option(
        None, "The training rows: a file, folder, glob or catalog table, or a list of them."
    )
    valid: list[str] | None = option(
        None, "The validation rows, given like `train`. If null, they are split off `train`."
    )
    test: list[str] | None = option(
        None, "The test rows, given like `train`. If null, they are split off `train`."
    )
    label: str = option("label", "The name of the label column.")
    positive: list[str] | None = option(
        None, "The label values that mean a click. If null, they are 1, true and yes."
    )
    negative: list[str] | None = option(
        None,
        "The label values that mean no click. If null, they are 0, -1, false and no, or the one "
        "value that is not in `positive`.",
    )
    threshold: float | None = option(None, "A numeric label at or above this value is positive.")
    weight: str | None = option(
        None, "A column of sample weights, which apply to the loss and to the metrics."
    )
    group: str | None = option(
        None, "A column, such as a request id, that marks the rows that are ranked together."
    )
    position: str | None = option(
        None,
        "A column that says where the row was shown, as a number or a name. The model learns "
        "its effect apart from the row's own. Scoring does not read it, and predicts for the top "
        "position.",
    )
    ids: list[str] = option([], "The columns that `predict` copies to its result.")
    max_rejected: float = option(
        0.01,
        "The job fails if more than this share of a split's rows, or of one class's rows, cannot "
        "be read.",
        least=0,
        most=1,
    )
    keep_negatives: float = option(
        1.0,
        "The share of negative training rows that is kept. Predicted probabilities are corrected "
        "for this down-sampling.",
        above=0,
        most=1,
    )
    split: Split = option(Split())
    generate: int | None = option(
        None,
        "If set, a synthetic click log with this many rows is first written to `OUTPUT/generated`.",
        least=100,
    )
    time: str | None = option(None, "The column that says when each row happened.")
    refresh: str | None = option(
        None,
        "How often the lookups that serving reads are refreshed. If null, it is `1h` for "
        "aggregates.",
    )
    label_delay: str = option(
        "0", "How long after a row's time its label becomes known, such as `30m`."
    )
    backfill: str = option(
        "7d",
        "How much older than the lookups' last refresh a row may be and still be scored. "
        "Retraining also looks this far back for rows that no version has learned.",
    )
    joins: dict[str, Join] = option({})
    aggregates: dict[str, Aggregate] = option({})

    @property
    def in_catalog(self) -> bool:
        return self.format == CATALOG_FORMAT

    @property
    def has_lookups(self) -> bool:
        return bool(self.joins or self.aggregates)

    @property
    def cuts_splits(self) -> bool:
        """Returns whether any rows of `train` are held out for validation or testing."""
        return not (self.valid and (self.test or not self.split.test))

    @property
    def effective_split(self) -> Split:
        """Returns `split` with `by` and `whole_groups` filled in from the time and the group."""
        split = self.split
        by_time = self.cuts_splits and self.time and split.column in (None, self.time)
        whole_groups = self.cuts_splits and bool(self.group) and split.whole_groups is not False
        by = split.by or ("time" if by_time else "hash")
        return replace(split, by=by, whole_groups=whole_groups)

    @property
    def split_column(self) -> str | None:
        return self.split.column or (self.time if self.effective_split.by == "time" else None)

    def lookup_columns(self) -> dict[str, str]:
        """Maps each column that a join or an aggregate reads to a config key that names it."""
        columns: dict[str, str] = {}
        for name, join in self.joins.items():
            columns |= dict.fromkeys(join.key or [], f"data.joins.{name}.key")
        for name, aggregate in self.aggregates.items():
            named = [*(aggregate.by or []), aggregate.of, aggregate.where]
            columns |= dict.fromkeys(filter(None, named), f"data.aggregates.{name}")
        if self.time and (self.aggregates or any(join.as_of for join in self.joins.values())):
            columns[self.time] = "data.time"
        return columns

    def for_side_table(self, join: Join, format: str) -> "Data":
        """Returns the settings with which the readers read a join's side table like a log."""
        source = {key.name: getattr(join, key.name) for key in fields(Source)}
        source["missing"] = [*self.missing, *join.missing]
        return Data(
            format=format,
            train=join.url,
            label=(join.table_key or join.key or [""])[0],  # a column that every row has
            max_rejected=self.max_rejected,
            time=join.as_of,
            **source,
        )
