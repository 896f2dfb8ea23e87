"""What is known about one column of the sample: its profile, and what its name suggests."""

import re
from dataclasses import dataclass, field, replace
from typing import Required, TypedDict

import numpy as np
import pyarrow.compute as pc

from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines.evaluation.quality.label_signal import CodedColumn
from xdeepfm.pipelines.features.cells import ColumnContext, Text, to_mask
from xdeepfm.pipelines.features.classes import FEWEST_REJECTED
from xdeepfm.pipelines.readers.records import Problems

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400  # in seconds
MAX_UNREADABLE = 0.005  # the share of a column's cells that may fail to parse as its kind
MAX_UNREADABLE_IN_CLASS = 0.05  # the same share among the positive rows, or the negative ones
PREFIX_END = "__"  # ends the prefix that a join gets for its columns


class FeatureOptions(TypedDict, total=False):
    """One entry of the config's `features`. The keys are printed in the order they were set."""

    kind: Required[str]
    column: str
    missing: list[str | int]
    hash_buckets: int
    separator: str
    weight_separator: str
    pooling: str
    max_length: int
    keep: str
    part: str
    format: str


def to_feature(options: FeatureOptions) -> Feature:
    """Returns the feature that loading these options from a config would give."""
    feature = Feature(**options)  # type: ignore[arg-type]
    feature.missing = list(map(str, feature.missing))
    return feature


@dataclass
class ColumnProfile:
    """The features proposed for a column, and its sampled cells in each form that they parse as."""

    features: dict[str, FeatureOptions] = field(default_factory=dict)  # empty if it is left out
    notes: list[str] = field(default_factory=list)  # these become comments in the config
    is_row_id: bool = False
    ids: Text | None = None
    numbers: np.ndarray | None = None
    seconds: np.ndarray | None = None  # since the epoch
    time_format: str | None = None
    items: tuple[Text, np.ndarray] | None = None  # the items of all the lists, and each one's row
    join: str | None = None  # the join that adds the column, unless it is the log's own

    @classmethod
    def left_out(cls, reason: str) -> "ColumnProfile":
        return cls(notes=[reason])

    def leave_out(self, reason: str) -> None:
        self.features, self.notes = {}, [reason]

    def in_rows(self, mask: np.ndarray) -> "ColumnProfile":
        """Returns a copy with only some of the rows, and with no notes."""
        copy = replace(self, notes=[])
        copy.ids = self.ids and Text(self.ids.values, self.ids.index[mask])
        copy.numbers = None if self.numbers is None else self.numbers[mask]
        copy.seconds = None if self.seconds is None else self.seconds[mask]
        if self.items:
            items, rows = self.items
            kept = mask[rows]
            copy.items = Text(items.values, items.index[kept]), (np.cumsum(mask) - 1)[rows[kept]]
        return copy

    def kinds(self) -> set[str]:
        return {feature["kind"] for feature in self.features.values()}

    def is_numeric(self) -> bool:
        return "numeric" in self.kinds()

    def is_categorical(self, name: str) -> bool:
        """Returns whether the feature that has the column's own name is categorical."""
        return name in self.features and self.features[name]["kind"] == "categorical"

    def codings(self) -> list[CodedColumn]:
        """Returns a scalar column's values, coded in each way in which its features read them."""
        codings = []
        if self.ids is not None and self.kinds() != {"numeric"}:
            codings.append(CodedColumn(self.ids.index + 1))
        if self.numbers is not None and self.is_numeric():
            codings.append(CodedColumn.of_numbers(self.numbers))
        return codings


Profiles = dict[str, ColumnProfile]  # by column name


def rejects_too_many(rejected: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether a column would cost too many rows, in all or in one class."""
    if rejected.mean() > MAX_UNREADABLE:
        return True
    return any(
        in_class.sum() >= max(FEWEST_REJECTED, MAX_UNREADABLE_IN_CLASS * len(in_class))
        for in_class in (rejected[labels], rejected[~labels])
    )


def new_context(name: str, data: Data) -> ColumnContext:
    """Returns a context for a trial parse, whose `problems` then lists the cells that failed."""
    return ColumnContext(name, data, Problems())


def first_problem(context: ColumnContext) -> str:
    """Returns why the first cell failed to parse, without the column's name."""
    return next(iter(context.problems.values())).partition(": ")[2]


def share_matching(text: Text, pattern: str) -> float:
    """Returns the share of the cells that match a pattern, not counting the missing ones."""
    matches = to_mask(pc.match_substring_regex(text.values, pattern))
    return float(matches[text.index[text.index >= 0]].mean())


def snake_case(name: str) -> str:
    """Returns `user_id` for `userId`, `User ID` and `USER-ID`."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", name)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").casefold()


class NamePattern:
    """A regex for column names in snake case, in which a space stands for an optional underscore.

    `name in pattern` tests a name, both with and without a join's prefix.
    """

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern.replace(" ", "_?"))

    def __contains__(self, name: str) -> bool:
        spellings = {name, name.rpartition(PREFIX_END)[2]}
        return any(self._pattern.search(snake_case(each)) for each in spellings)


_ENTITY = (
    "(user|customer|client|member|visitor|buyer|account|author|creator|uploader|artist|publisher"
    "|advertiser|seller|vendor|merchant|supplier|manufacturer|brand|shop|store|item|product|movie"
    "|video|article|song|music|album|hotel|listing|ad|creative|app|site|domain|channel"
    "|placement|(sub )?category|cate?|genre|topic|tag|segment|cluster|device|browser|country|region"
    "|province|city|language)"
)
ID_NAMES = NamePattern(
    "(^|_)(id|uid|uuid|key|code|zip|zipcode|postcode|sku|index|token)$"
    f"|^({_ENTITY} )?{_ENTITY}( (id|idx|no|nr|number|code|type))?$|^(row|qid|unnamed_0)$"
)
QUANTITY_NAMES = NamePattern(
    "(^|_)(price|cost|amount|age|count|cnt|num|total|sum|score|years?|months|days|hours|seconds"
    "|minutes|ms|duration|length|size|views|clicks|likes|visits|orders|followers|balance|income"
    "|salary|spend|quantity|qty|stock|weight|height|width|distance|tenure|percent|pct|position"
    "|rank|float)($|_)|^n_"
)
LIST_NAMES = NamePattern(
    "(^|_)(ids|tags?|list|genres|categories|labels|topics|keywords|items|history)$"
)
# These name the ids of users and items, which recur from one request to the next.
ENTITY_ID_NAMES = NamePattern(
    "(^|_)(user|uid|customer|member|device|item|product|movie|video|article|ad|song)(id)?(_|$)"
)
_REQUEST_NAMES = [  # the likeliest first
    NamePattern(f"(^|_)({words})( (id|uuid|key|token))?$")
    for words in (
        "request|req|impression|imp|slate|auction|display|page view|qid",
        "(search|query|list) id",
        "session",
    )
]

_ENGAGEMENT = "(read|watch|play|stay|dwell|view|listen)(ing|ed)?"
_DURATION = "(time|ms|secs?|seconds|duration|ratio|pct|percent|percentage|progress)"
# A name with an outcome word describes an outcome, unless it also has a word for the past.
OUTCOME_WORDS = NamePattern(
    "(^|_)(clicked|converted|conversion|purchased|bought|liked|shared|dwell|revenue|scroll"
    "|(read|watch|play|stay) (time|ms|seconds))(_|$)"
)
PAST_WORDS = NamePattern(
    "(^|_)(last|prev|previous|past|before|ever|hist|history|avg|mean|total|count|cnt|num|n|rate"
    r"|ratio|user|item|id|ids|\d+[dh])(_|$)"
)
OUTCOME_TOTAL_NAMES = NamePattern(
    "(^|_)(c[tv]r|(show|impression|click|like|play|view|share"
    "|comment|order|purchase|conversion|rating)"
    "(s| (user )?(cnt|count|num|rate))|(avg|mean|average) rating)$"
)
# These match whole names: the first those of numbers, and the second those of two-valued columns.
OUTCOME_MEASURE_NAMES = NamePattern(
    f"^((video|page|profile|comment) )?{_ENGAGEMENT} {_DURATION}( (ms|s|secs?|seconds))?$"
    "|^time (spent|on page)( (ms|s|secs?|seconds))?$|^(reward|gmv|order value|purchase amount)$"
)
OUTCOME_FLAG_NAMES = NamePattern(
    "^((is|was|did|if) )?(click|(dis)?like|(un)?follow|comment|forward|hate|share|collect|save"
    "|fav(ou?rite)?|bookmark|download|install|purchase|buy|order|convert|conversion|book|retweet"
    "|repost|reply|report|skipp?|bounce|finish|complete|play|view|watch|read|engage|not interested"
    "|(add(ed)? (to )?)?cart|(long|short|valid|effective|complete|full) (view|play|watch)"
    "|profile enter|enter profile)(e?d)?( (flag|label))?$"
)

_POSITION_PREFIX = (
    "((display|displayed|shown|served|logged|impression|result|list|slate|feed|search|item|ad) )"
)
_POSITION_SUFFIX = "( (index|idx|no|number|in (list|slate|feed|page|request)))?"
POSITION_NAMES = NamePattern(
    f"^{_POSITION_PREFIX}?(position|pos|rank|ranking){_POSITION_SUFFIX}$"
    "|^(display|shown) (order|index)$"
)
SLOT_NAMES = NamePattern(
    f"^{_POSITION_PREFIX}?slot{_POSITION_SUFFIX}$"
)  # in a ranking, or on a page
_POLICY = (
    "(old|prev|previous|prod|production|logged|logging|behaviou?r|policy|model|ranker|rank|ranking"
    "|rerank|ltr|bandit)"
)
RANKER_OUTPUT_NAMES = NamePattern(
    f"^({_POLICY} )*((inverse )?propensity( (score|weight))?|p score|ip[sw]( weight)?|p c[tv]r|ecpm"
    "|(action|selection|exposure) prob(ability)?"
    "|pred(icted|iction)?( (score|prob|probability|ctr|cvr))?)$"
    f"|^({_POLICY} )+(score|prob|probability|prediction|logit|output)$"
)
PREDICTION_WORDS = NamePattern(
    "(^|_)(p|score|prob|proba|probability|pred|predicted|prediction)(_|$)"
)


def request_name_rank(name: str) -> int | None:
    """Returns 0 for the names likeliest to be a request id, more for others, and else None."""
    return next((rank for rank, names in enumerate(_REQUEST_NAMES) if name in names), None)
