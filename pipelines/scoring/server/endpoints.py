"""The bodies that `/score`, `/rank` and `/explain` take and return, and their OpenAPI description.

Nothing here depends on HTTP. A bad request raises UserError.
"""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple, NotRequired, TypedDict

import yaml

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.tasks import PROBABILITY, SCORE, output_names
from xdeepfm.pipelines.features.kinds.base import Kind
from xdeepfm.pipelines.scoring.explainer import Explanation, explanation_cost
from xdeepfm.pipelines.scoring.predictor import BasePredictor
from xdeepfm.pipelines.scoring.scorer import Scored, entries_of
from xdeepfm.pipelines.scoring.server.served_model import ServedModel

MAX_ROWS = 10_000  # openapi.yaml states this too
MAX_MIXED_ROWS = 50_000  # that are scored for one request to /explain, unless it has a single row

RequestBody = Mapping[str, Any]  # as the client sent it, so nothing about it is known yet


class ScoreResponse(TypedDict):
    version: str
    probability: list[float]
    score: NotRequired[list[float]]
    tasks: NotRequired[dict[str, list[float]]]


class RankResponse(TypedDict):
    version: str
    ranking: list[dict[str, object]]  # the fields of `Ranked` or of `Blended`


class ExplainResponse(TypedDict):
    version: str
    explanations: list[Explanation]


class ColumnSchema(TypedDict):
    type: list[str]
    description: str


class Answer(NamedTuple):
    content: Mapping[str, object]
    scored: Scored | None = None


def score(model: ServedModel, request: RequestBody) -> Answer:
    _refuse_unknown_keys(request, ["rows"])
    scored = model.score_request(_rows(request, "rows"))
    by_task = {name: values.tolist() for name, values in scored.predictions.items()}
    response = ScoreResponse(version=model.version, probability=by_task.pop(PROBABILITY))
    if model.predictor.config.blend:
        response["score"] = by_task.pop(SCORE)
    if by_task:
        response["tasks"] = by_task
    return Answer(response, scored)


def rank(model: ServedModel, request: RequestBody) -> Answer:
    _refuse_unknown_keys(request, ["context", "candidates", "top_k", "blend"])
    context, top_k = request.get("context", {}), request.get("top_k")
    if top_k is not None and type(top_k) is not int:
        raise UserError(f"top_k must be a whole number, not {json.dumps(top_k)[:60]}.")
    if not isinstance(context, dict):
        raise UserError("context must be an object of the columns that the candidates share.")
    scored = model.rank_request(context, _rows(request, "candidates"), top_k, request.get("blend"))
    ranking = [entry._asdict() for entry in entries_of(scored)]
    return Answer(RankResponse(version=model.version, ranking=ranking), scored)


def explain(model: ServedModel, request: RequestBody) -> Answer:
    _refuse_unknown_keys(request, ["rows"])
    rows = _rows(request, "rows", _most_explained_rows(model))
    return Answer(ExplainResponse(version=model.version, explanations=model.explain(rows)))


def _most_explained_rows(model: ServedModel) -> int:
    return max(1, MAX_MIXED_ROWS // explanation_cost(model.predictor))


def _refuse_unknown_keys(request: RequestBody, known: Sequence[str]) -> None:
    for key in request:
        if key not in known:
            raise UserError(f"The request has the unknown key {key[:60]!r}. {nearest(key, known)}")


def _rows(request: RequestBody, key: str, limit: int = MAX_ROWS) -> object:
    rows = request.get(key)
    columns: list[Any] = list(rows.values()) if isinstance(rows, dict) else [rows]
    if not set(map(type, columns)) <= {list}:
        raise UserError(
            f"The request needs {key!r}: an array with an object for each row, or an object with "
            "an array for each column."
        )
    if (count := max(map(len, columns), default=0)) > limit:
        raise UserError(f"There are {count:,} {key}, and the limit is {limit:,}.")
    if isinstance(rows, list) and not set(map(type, rows)) <= {dict}:
        index = next(index for index, row in enumerate(rows) if not isinstance(row, dict))
        raise UserError(f"Row {index} of {key} must be an object, with a key for each column.")
    return rows


def describe_api(model: ServedModel, needs_token: bool) -> Mapping[str, Any]:
    """Returns openapi.yaml, completed with the model's columns and tasks."""
    document, predictor = copy.deepcopy(_openapi_template()), model.predictor
    document["info"].update(title=f"xdeepfm: {predictor.config.model.name}", version=model.version)

    schemas, columns = document["components"]["schemas"], _column_schemas(predictor)
    schemas["Row"]["properties"] = schemas["Columns"]["properties"] = columns
    optional = predictor.inputs.columns.optional
    # A column named like a.b is never required, since a row may give it as a nested object.
    schemas["Row"]["required"] = [n for n in columns if n not in optional and "." not in n]

    arrays = {
        n: {"type": "array", "items": cell, "maxItems": MAX_ROWS} for n, cell in columns.items()
    }
    schemas["ByColumn"]["properties"] = arrays

    shared, number = document.pop("x-shared"), {"type": "number"}
    numbers = {"type": "array", "items": number}
    shared["task_arrays"]["properties"] = dict.fromkeys(model.tasks, numbers)
    shared["task_numbers"]["properties"] = dict.fromkeys(model.tasks, number)
    shared["blend"]["properties"] = dict.fromkeys([PROBABILITY, *model.tasks], number)
    shared["explained_rows"]["maxItems"] = _most_explained_rows(model)
    attribution = {"$ref": "#/components/schemas/Attribution"}
    shared["attributions"]["properties"] = dict.fromkeys(
        output_names(predictor.config), attribution
    )
    for key, is_given in (("tasks", model.tasks), (SCORE, predictor.config.blend)):
        if not is_given:
            del shared["scores"]["properties"][key]
            shared["scores"]["required"].remove(key)
    if not needs_token:
        del document["security"], document["components"]["securitySchemes"]
        for path in ("/score", "/rank", "/explain"):
            del document["paths"][path]["post"]["responses"]["401"]
    return document


@functools.cache
def _openapi_template() -> Any:
    return yaml.safe_load(resources.files(__package__).joinpath("openapi.yaml").read_text())


def _column_schemas(predictor: BasePredictor) -> dict[str, ColumnSchema]:
    kinds = predictor.encoder.kinds
    first_feature_of = {kind.raw_column(name): name for name, kind in reversed(kinds.items())}
    schemas = {}
    for column, setting in predictor.inputs.columns.required.items():
        description, types = f"Read by {setting}.", Kind.json_types
        if feature := first_feature_of.get(column):
            kind = predictor.config.features[feature].kind
            description, types = (
                f"Read by {setting}, of the kind {kind}.",
                kinds[feature].json_types,
            )
        if column in predictor.lookups.plan.outputs:
            description += " It is looked up, unless the row gives it."
        schemas[column] = ColumnSchema(type=[*types, "null"], description=description)
    return schemas
