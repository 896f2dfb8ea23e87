"""The bodies that `/score`, `/rank` and `/explain` take and return, and their OpenAPI description.

Nothing here depends on HTTP. A bad request raises UserError.
"""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NotRequired, TypedDict

import yaml

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.tasks import PROBABILITY, SCORE, output_names
from xdeepfm.pipelines.features.kinds.base import Kind
from xdeepfm.pipelines.scoring.explainer import Explanation, explanation_cost
from xdeepfm.pipelines.scoring.predictor import BasePredictor
from xdeepfm.pipelines.scoring.server.reloading import ServedModel

MAX_ROWS = 10_000  # openapi.yaml states this too
MAX_MIXED_ROWS = 50_000  # that are scored for one request to /explain, unless it has a single row
MAX_COLUMNS = 5_000  # the distinct keys in all the rows, whether or not the model reads them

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


def score(model: ServedModel, request: RequestBody) -> ScoreResponse:
    _refuse_unknown_keys(request, ["rows"])
    predictions = model.predict(_rows(request, "rows"))
    by_task = {name: values.tolist() for name, values in predictions.items()}
    response = ScoreResponse(version=model.version, probability=by_task.pop(PROBABILITY))
    if model.predictor.config.blend:
        response["score"] = by_task.pop(SCORE)
    if by_task:
        response["tasks"] = by_task
    return response


def rank(model: ServedModel, request: RequestBody) -> RankResponse:
    _refuse_unknown_keys(request, ["context", "candidates", "top_k", "blend"])
    context, top_k = request.get("context", {}), request.get("top_k")
    if top_k is not None and type(top_k) is not int:
        raise UserError(f"top_k must be a whole number, not {json.dumps(top_k)[:60]}.")
    if not isinstance(context, dict):
        raise UserError("context must be an object of the columns that the candidates share.")
    _check_column_count([context], "context")
    ranked = model.rank(context, _rows(request, "candidates"), top_k, request.get("blend"))
    return RankResponse(version=model.version, ranking=[entry._asdict() for entry in ranked])


def explain(model: ServedModel, request: RequestBody) -> ExplainResponse:
    _refuse_unknown_keys(request, ["rows"])
    rows = _rows(request, "rows", _most_explained_rows(model))
    return ExplainResponse(version=model.version, explanations=model.explain(rows))


def _most_explained_rows(model: ServedModel) -> int:
    return max(1, MAX_MIXED_ROWS // explanation_cost(model.predictor))


def _refuse_unknown_keys(request: RequestBody, known: Sequence[str]) -> None:
    for key in request:
        if key not in known:
            raise UserError(f"The request has the unknown key {key[:60]!r}. {nearest(key, known)}")


def _rows(request: RequestBody, key: str, limit: int = MAX_ROWS) -> list[dict[str, object]]:
    rows = request.get(key)
    if not isinstance(rows, list):
        raise UserError(f"The request needs {key!r}: an array with an object for each row.")
    if len(rows) > limit:
        raise UserError(f"There are {len(rows):,} {key}, and the limit is {limit:,}.")
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            raise UserError(f"Row {index} of {key} must be an object, with a key for each column.")
    _check_column_count(rows, key)
    return rows


def _check_column_count(rows: list[dict[str, object]], key: str) -> None:
    if len(set().union(*rows)) > MAX_COLUMNS:
        raise UserError(f"There are over {MAX_COLUMNS:,} columns in {key}, which is the limit.")


def describe_api(model: ServedModel, needs_token: bool) -> Mapping[str, Any]:
    """Returns openapi.yaml, completed with the model's columns and tasks."""
    document, predictor = copy.deepcopy(_openapi_template()), model.predictor
    document["info"].update(title=f"xdeepfm: {predictor.config.model.name}", version=model.version)

    schemas, columns = document["components"]["schemas"], _column_schemas(predictor)
    schemas["Row"]["properties"] = schemas["Columns"]["properties"] = columns
    optional = predictor.inputs.columns.optional
    # A column named like a.b is never required, since a row may give it as a nested object.
    schemas["Row"]["required"] = [n for n in columns if n not in optional and "." not in n]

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
