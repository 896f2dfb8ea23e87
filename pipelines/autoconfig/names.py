"""What a column's name suggests, whatever its letter case and however its words are joined."""

import re


def words_of(name: str) -> str:
    """Returns the name in lower case, with `userId` and `User ID` as `user_id`."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", name)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").casefold()


class Names:
    """A pattern for the words of a name. In it, a space is a gap that may be left out."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern.replace(" ", "_?"))

    def __contains__(self, name: str) -> bool:
        return self._pattern.search(words_of(name)) is not None


_ENTITY = (
    "(user|customer|client|member|visitor|buyer|account|author|creator|uploader|artist|publisher"
    "|advertiser|seller|vendor|merchant|supplier|manufacturer|brand|shop|store|item|product|movie"
    "|video|article|song|music|album|hotel|listing|ad|creative|app|site|domain|channel"
    "|placement|(sub )?category|cate?|genre|topic|tag|segment|cluster|device|browser|country|region"
    "|province|city|language)"
)
IDS = Names(
    "(^|_)(id|uid|uuid|key|code|zip|zipcode|postcode|sku|index|token)$"
    f"|^({_ENTITY} )?{_ENTITY}( (id|idx|no|nr|number|code|type))?$|^(row|qid|unnamed_0)$"
)
QUANTITIES = Names(
    "(^|_)(price|cost|amount|age|count|cnt|num|total|sum|score|years?|months|days|hours|seconds"
    "|minutes|ms|duration|length|size|views|clicks|likes|visits|orders|followers|balance|income"
    "|salary|spend|quantity|qty|stock|weight|height|width|distance|tenure|percent|pct|position"
    "|rank|float)($|_)|^n_"
)
LISTS = Names("(^|_)(ids|tags?|list|genres|categories|labels|topics|keywords|items|history)$")
# Ids that come again from one request to the next.
LASTING = Names(
    "(^|_)(user|uid|customer|member|device|item|product|movie|video|article|ad|song)(id)?(_|$)"
)
_REQUESTS = [  # the likeliest first
    Names(f"(^|_)({words})( (id|uuid|key|token))?$")
    for words in (
        "request|req|impression|imp|slate|auction|display|page view|qid",
        "(search|query|list) id",
        "session",
    )
]

_DWELLING = "(read|watch|play|stay|dwell|view|listen)(ing|ed)?"
_SPAN = "(time|ms|secs?|seconds|duration|ratio|pct|percent|percentage|progress)"
# A name with one of these words is an outcome's, unless another word puts it in the past.
OUTCOME_WORDS = Names(
    "(^|_)(clicked|converted|conversion|purchased|bought|liked|shared|dwell|revenue|scroll"
    "|(read|watch|play|stay) (time|ms|seconds))(_|$)"
)
PAST_WORDS = Names(
    "(^|_)(last|prev|previous|past|before|ever|hist|history|avg|mean|total|count|cnt|num|n|rate"
    r"|ratio|user|item|id|ids|\d+[dh])(_|$)"
)
# These are whole names: of a number, and of a column with two values.
OUTCOME_MEASURES = Names(
    f"^((video|page|profile|comment) )?{_DWELLING} {_SPAN}( (ms|s|secs?|seconds))?$"
    "|^time (spent|on page)( (ms|s|secs?|seconds))?$|^(reward|gmv|order value|purchase amount)$"
)
OUTCOME_FLAGS = Names(
    "^((is|was|did|if) )?(click|(dis)?like|(un)?follow|comment|forward|hate|share|collect|save"
    "|fav(ou?rite)?|bookmark|download|install|purchase|buy|order|convert|conversion|book|retweet"
    "|repost|reply|report|skipp?|bounce|finish|complete|play|view|watch|read|engage|not interested"
    "|(add(ed)? (to )?)?cart|(long|short|valid|effective|complete|full) (view|play|watch)"
    "|profile enter|enter profile)(e?d)?( (flag|label))?$"
)

_SHOWN = (
    "((display|displayed|shown|served|logged|impression|result|list|slate|feed|search|item|ad) )"
)
_PLACE = "( (index|idx|no|number|in (list|slate|feed|page|request)))?"
POSITIONS = Names(f"^{_SHOWN}?(position|pos|rank|ranking){_PLACE}$|^(display|shown) (order|index)$")
SLOTS = Names(f"^{_SHOWN}?slot{_PLACE}$")  # a place in a ranking, or a place on a page
_POLICY = (
    "(old|prev|previous|prod|production|logged|logging|behaviou?r|policy|model|ranker|rank|ranking"
    "|rerank|ltr|bandit)"
)
RANKER_OUTPUTS = Names(
    f"^({_POLICY} )*((inverse )?propensity( (score|weight))?|p score|ip[sw]( weight)?|p c[tv]r|ecpm"
    "|(action|selection|exposure) prob(ability)?"
    "|pred(icted|iction)?( (score|prob|probability|ctr|cvr))?)$"
    f"|^({_POLICY} )+(score|prob|probability|prediction|logit|output)$"
)
PREDICTION_WORDS = Names("(^|_)(p|score|prob|proba|probability|pred|predicted|prediction)(_|$)")


def request_rank(name: str) -> int | None:
    """Returns how likely the name is a request's, from 0 for the likeliest, or None."""
    return next((rank for rank, names in enumerate(_REQUESTS) if name in names), None)
