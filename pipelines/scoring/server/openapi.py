"""The OpenAPI description of the server, with the columns of the model that it now serves."""

from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.features.kinds.base import Kind
from xdeepfm.pipelines.scoring.server.answers import MAX_ROWS
from xdeepfm.pipelines.scoring.server.current import ServedModel
from xdeepfm.pipelines.storage import Json

_NUMBER, _TEXT = {"type": "number"}, {"type": "string"}
_ERRORS = {
    "400": "The body is not a JSON object, or is nested too deeply.",
    "408": "The headers or the body came too slowly.",
    "413": "The body is too large.",
    "415": "The body is compressed.",
    "422": "A key, a row or a column is wrong. The message names it.",
    "431": "The headers are too large.",
    "503": "The server is overloaded, or has no model yet. Try again.",
}


def describe(model: ServedModel, needs_token: bool) -> Json:
    columns, required = _columns(model)
    errors = _ERRORS | ({"401": "The token is missing or wrong."} if needs_token else {})
    scores = {"version": _TEXT, PROBABILITY: _array(_NUMBER)}
    if model.tasks:
        scores["tasks"] = _object(dict.fromkeys(model.tasks, _array(_NUMBER)))
    ranked = {"candidate": {"type": "integer"}, PROBABILITY: _NUMBER, "score": _NUMBER}
    ranked["tasks"] = _object(dict.fromkeys(model.tasks, _NUMBER))
    ranking = {
        "context": _named("Columns"),
        "candidates": _array(_named("Columns")) | {"maxItems": MAX_ROWS},
        "top_k": {"type": ["integer", "null"], "minimum": 0},
        "blend": _object(dict.fromkeys([PROBABILITY, *model.tasks], _NUMBER)),
    }
    paths = {
        "/score": _post(
            "score",
            "Each row's probability, in the order of the rows.",
            _object({"rows": _array(_named("Row")) | {"maxItems": MAX_ROWS}}, ["rows"]),
            _object(scores, list(scores)),
            errors,
        ),
        "/rank": _post(
            "rank",
            "The likeliest candidates first. Give each column in the context or in the candidates.",
            _object(ranking, ["candidates"]),
            _object(
                {"version": _TEXT, "ranking": _array(_object(ranked, ["candidate", PROBABILITY]))},
                ["version", "ranking"],
            ),
            errors,
        ),
        "/health": _get("The process is running.") | {"security": []},
        "/ready": _get("A model is loaded.") | {"security": []},
        "/metrics": _get("Metrics in Prometheus's text format."),
    }
    components: Json = {
        "schemas": {
            "Row": _object(columns, required),
            "Columns": _object(columns),
            "Error": _object({"error": _TEXT}, ["error"]),
        }
    }
    described: Json = {
        "openapi": "3.1.0",
        "info": {"title": f"xdeepfm: {model.opened.config.model.name}", "version": model.version},
        "paths": {
            path: {"post" if "requestBody" in operation else "get": operation}
            for path, operation in paths.items()
        },
        "components": components,
    }
    if needs_token:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        described["security"] = [{"token": []}]
    return described


def _columns(model: ServedModel) -> tuple[Json, list[str]]:
    """The schema of each column that the model reads, and those that a row must have."""
    opened, schemas = model.opened, {}
    readers = {kind.raw_column(name): name for name, kind in reversed(opened.encoder.kinds.items())}
    for column, setting in opened.wanted.required.items():
        about, types = f"Read by {setting}.", Kind.json_types
        if feature := readers.get(column):
            about = f"Read by {setting}, of the kind {opened.config.features[feature].kind}."
            types = opened.encoder.kinds[feature].json_types
        if column in opened.lookups.plan.outputs:
            about += " It is looked up, unless the row gives it."
        schemas[column] = {"type": [*types, "null"], "description": about}
    # A name like a.b may also be given as an object within the row.
    return schemas, [c for c in schemas if c not in opened.wanted.optional and "." not in c]


def _post(name: str, summary: str, request: Json, answer: Json, errors: dict[str, str]) -> Json:
    responses = {"200": {"description": summary, **_content(answer)}}
    for status, about in errors.items():
        responses[status] = {"description": about, **_content(_named("Error"))}
    return {
        "operationId": name,
        "summary": summary,
        "requestBody": {"required": True, **_content(request | {"additionalProperties": False})},
        "responses": responses,
    }


def _get(summary: str) -> Json:
    return {"summary": summary, "responses": {"200": {"description": summary}}}


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _object(properties: Json, required: list[str] | None = None) -> Json:
    return {"type": "object", "properties": properties, "required": required or []}


def _array(items: Json) -> Json:
    return {"type": "array", "items": items}


def _named(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}
