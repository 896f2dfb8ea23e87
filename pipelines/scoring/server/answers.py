"""What `/score` and `/rank` answer, apart from HTTP. A bad request raises UserError."""

from collections.abc import Sequence
from typing import Any

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.scoring.server.current import ServedModel
from xdeepfm.pipelines.storage import Json

MAX_ROWS = 10_000
MAX_COLUMNS = 5_000  # distinct keys in all the rows, read or not


def score(model: ServedModel, request: Json) -> Json:
    _check_keys(request, ["rows"])
    predicted = {name: own.tolist() for name, own in model.predict(_rows(request, "rows")).items()}
    answer = {"version": model.version, PROBABILITY: predicted.pop(PROBABILITY)}
    return answer | ({"tasks": predicted} if predicted else {})


def rank(model: ServedModel, request: Json) -> Json:
    _check_keys(request, ["context", "candidates", "top_k", "blend"])
    context, top_k = request.get("context", {}), request.get("top_k")
    if top_k is not None and type(top_k) is not int:
        raise UserError(f"top_k must be a whole number, not {top_k!r}.")
    if not isinstance(context, dict):
        raise UserError("context must be an object of the columns that the candidates share.")
    _check_columns([context], "context")
    ranked = model.rank(context, _rows(request, "candidates"), top_k, request.get("blend"))
    return {"version": model.version, "ranking": [each._asdict() for each in ranked]}


def _check_keys(request: Json, known: Sequence[str]) -> None:
    for key in request:
        if key not in known:
            raise UserError(f"The request has the unknown key {key[:60]!r}. {nearest(key, known)}")


def _rows(request: Json, key: str) -> list[Any]:
    rows = request.get(key)
    if not isinstance(rows, list):
        raise UserError(f"The request needs {key!r}: an array with an object for each row.")
    if len(rows) > MAX_ROWS:
        raise UserError(f"There are {len(rows):,} {key}, and the limit is {MAX_ROWS:,}.")
    for at, row in enumerate(rows):
        if not isinstance(row, dict):
            raise UserError(f"Row {at} of {key} must be an object, with a key for each column.")
    _check_columns(rows, key)
    return rows


def _check_columns(rows: list[Json], key: str) -> None:
    if len(set().union(*rows)) > MAX_COLUMNS:
        raise UserError(f"There are over {MAX_COLUMNS:,} columns in {key}, which is the limit.")
