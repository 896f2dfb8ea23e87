"""The keys under `features`, `tasks` and `dataset`: what is encoded, and how it is stored."""

from dataclasses import dataclass

from xdeepfm.configs.schema.option import option

ENCODINGS = ("interpolated", "scaled", "log", "quantile", "log_squared", "edges")
TIME_PARTS = ("hour", "weekday", "weekend", "day", "month", "year", "minute", "hour_of_week")
MAX_FIELDS = 2_000
MAX_VECTOR = 8_192
MAX_SEQUENCE = 1_000
MAX_TASKS = 32
MAX_ROWS = 2**31 - 3  # An embedding table's ids are int32, and two of them are reserved.


@dataclass
class Feature:
    kind: str = option("categorical", "The kind of value that the column holds.")
    column: str | None = option(None, "The column to read. If null, it is the feature's name.")
    missing: list[str] = option(
        [], "Values that count as missing in this feature, in addition to `data.missing`."
    )
    exact: bool | None = option(
        None,
        "Whether `8` and `8.0`, or `true` and `True`, are different values. If null, they are the "
        "same value unless a training file contains both spellings.",
    )
    min_count: int | None = option(None, "Overrides `dataset.min_count` for this feature.", least=1)
    max_size: int | None = option(
        None, "Overrides `dataset.max_size` for this feature.", least=1, most=MAX_ROWS
    )
    hash_buckets: int | None = option(
        None,
        "If set, values are hashed into this many embedding rows and no vocabulary is kept. "
        "Crosses are always hashed, by default into 100,000 rows.",
        least=1,
        most=MAX_ROWS,
    )
    share: str | None = option(
        None, "Another feature whose vocabulary and embedding table this feature uses."
    )
    dim: int | None = option(
        None,
        "The width of this feature's embedding table. A learned matrix projects its rows to "
        "`model.dim`. If null, it is the width of the pretrained `vectors`, or else `model.dim`.",
        least=1,
        most=MAX_VECTOR,
    )
    vectors: str | None = option(
        None, "A file of pretrained embeddings that the table starts from."
    )
    separator: str = option(
        "|",
        "The separator between the values in a text cell. If no training cell contains `|`, the "
        "separator is detected.",
    )
    weight_separator: str | None = option(
        None, "The separator between a value and its weight, such as `:` in `a:0.5`."
    )
    pooling: str = option(
        "sum", "How the embeddings of a cell's values are combined.", choices=("sum", "mean")
    )
    max_length: int | None = option(
        None,
        "The maximum number of values that are kept from a cell. If null, a sequence keeps its "
        "aggregate's `length`, or 50.",
        least=1,
    )
    keep: str = option(
        "first", "Which values are kept from a cell over `max_length`.", choices=("first", "last")
    )
    target: str | None = option(None, "The feature that a sequence's values are compared with.")
    encoding: str = option("interpolated", "How a number becomes a vector.", choices=ENCODINGS)
    buckets: int = option(
        16,
        "The number of quantile buckets for the `quantile` and `interpolated` encodings.",
        least=2,
        most=1024,
    )
    edges: list[float] | None = option(
        None, "The bucket edges for `encoding: edges`, in increasing order."
    )
    length: int | None = option(
        None,
        "The number of elements in a vector. If null, it is the length that most rows have.",
        least=1,
        most=MAX_VECTOR,
    )
    part: str = option("hour", "The part of the time that is used.", choices=TIME_PARTS)
    format: str | None = option(
        None,
        "The format of an ambiguous time: a `strptime` format, `excel`, `unix`, or Unix time with "
        "its unit (`unix_s`, `unix_ms`, `unix_us` or `unix_ns`).",
    )
    of: list[str] | None = option(None, "The features that are crossed.")
    legacy: bool = option(
        False,
        "Whether cells are read as releases up to c87a59b read them. It is set automatically for "
        "datasets and models that those releases stored, so that their scores do not change.",
    )


@dataclass
class Task:
    label: str | None = option(None, "The column to predict. If null, it is the task's name.")
    kind: str = option(
        "binary",
        "Whether the task predicts a probability or a number.",
        choices=("binary", "regression"),
    )
    weight: float = option(
        1.0, "The weight of this task's loss. The loss of `data.label` has weight 1.", above=0
    )
    given: str | None = option(
        None,
        "The outcome that must happen before this one can: the column of `data.label`, or another "
        "binary task.",
    )
    positive: list[str] | None = option(
        None, "The label values that are positive, as in `data.positive`."
    )
    negative: list[str] | None = option(
        None, "The label values that are negative, as in `data.negative`."
    )
    threshold: float | None = option(None, "A numeric label at or above this value is positive.")

    @property
    def is_binary(self) -> bool:
        return self.kind == "binary"


@dataclass
class Dataset:
    url: str | None = option(
        None, "The folder for the encoded rows. If null, it is `OUTPUT/dataset`."
    )
    min_count: int = option(
        2, "A value that occurs fewer times in the training rows is treated as unknown.", least=1
    )
    max_size: int = option(
        MAX_ROWS,
        "The maximum size of a vocabulary. The most frequent values are kept.",
        least=1,
        most=MAX_ROWS,
    )
    shard_rows: int = option(
        1_000_000, "The target for the maximum number of rows in a Parquet shard.", least=1
    )
