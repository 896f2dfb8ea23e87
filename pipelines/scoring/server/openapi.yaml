# The part of the server's OpenAPI description that is the same for every model. `describe_api` in
# endpoints.py fills in each null and each empty `properties`, and removes `x-shared`.
openapi: 3.1.0
info: {title: null, version: null}

x-shared:
  task_arrays: &task_arrays {type: object, properties: {}, required: []}
  task_numbers: &task_numbers {type: object, properties: {}, required: []}
  blend: &blend {type: object, properties: {}, required: []}
  scores: &scores
    type: object
    properties:
      version: {type: string}
      probability: {type: array, items: {type: number}}
      score: {type: array, items: {type: number}, description: The model's blend of the predictions.}
      tasks: *task_arrays
    required: [version, probability, score, tasks]
  explained_rows: &explained_rows {type: array, items: {$ref: "#/components/schemas/Row"}, maxItems: null}
  by_column: &by_column {$ref: "#/components/schemas/ByColumn"}
  attributions: &attributions {type: object, properties: {}, required: [probability]}
  error: &error
    content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
  errors: &errors
    "400": {description: "The body is not a JSON object, or is nested too deeply.", <<: *error}
    "401": {description: The token is missing or wrong., <<: *error}
    "408": {description: The headers or the body came too slowly., <<: *error}
    "413": {description: The body is too large., <<: *error}
    "415": {description: The body is compressed., <<: *error}
    "422": {description: "A key, a row or a column is wrong. The message names it.", <<: *error}
    "431": {description: The headers are too large., <<: *error}
    "503": {description: "The server is overloaded, or has no model yet. Try again.", <<: *error}

paths:
  /score:
    post:
      operationId: score
      summary: &score Each row's probability, in the order of the rows.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                rows:
                  oneOf:
                    - {type: array, items: {$ref: "#/components/schemas/Row"}, maxItems: 10000}
                    - *by_column
              required: [rows]
              additionalProperties: false
      responses:
        "200":
          description: *score
          content:
            application/json:
              schema: *scores
        <<: *errors
  /rank:
    post:
      operationId: rank
      summary: &rank The best candidates first, by the request's blend, the model's blend or the probability. Give each column in the context or in the candidates.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                context: {$ref: "#/components/schemas/Columns"}
                candidates:
                  oneOf:
                    - {type: array, items: {$ref: "#/components/schemas/Columns"}, maxItems: 10000}
                    - *by_column
                top_k: {type: [integer, "null"], minimum: 0}
                blend: *blend
              required: [candidates]
              additionalProperties: false
      responses:
        "200":
          description: *rank
          content:
            application/json:
              schema:
                type: object
                properties:
                  version: {type: string}
                  ranking:
                    type: array
                    items:
                      type: object
                      properties:
                        candidate: {type: integer}
                        probability: {type: number}
                        score: {type: number}
                        tasks: *task_numbers
                      required: [candidate, probability]
                required: [version, ranking]
        <<: *errors
  /explain:
    post:
      operationId: explain
      summary: &explain Each row's looked-up values, and each feature's share of each prediction.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties: {rows: {oneOf: [*explained_rows, *by_column]}}
              required: [rows]
              additionalProperties: false
      responses:
        "200":
          description: *explain
          content:
            application/json:
              schema:
                type: object
                properties:
                  version: {type: string}
                  explanations:
                    type: array
                    items:
                      type: object
                      properties:
                        looked_up: {type: object, description: The columns that joins and aggregates added.}
                        features: {type: object, additionalProperties: {$ref: "#/components/schemas/Reading"}}
                        predictions: *attributions
                      required: [looked_up, features, predictions]
                required: [version, explanations]
        <<: *errors
  /health:
    get:
      summary: &health The process is running.
      responses: {"200": {description: *health}}
      security: []
  /ready:
    get:
      summary: &ready A model is loaded.
      responses: {"200": {description: *ready}}
      security: []
  /metrics:
    get:
      summary: &metrics Metrics in Prometheus's text format.
      responses: {"200": {description: *metrics}}

components:
  schemas:
    Row: {type: object, properties: {}, required: null}
    Columns: {type: object, properties: {}, required: []}
    ByColumn: {type: object, properties: {}, description: An array for each column. All have the same length.}
    Reading:
      type: object
      properties:
        value: {type: [string, number, array, "null"], description: What the feature was read as. Null is missing.}
        unknown: {type: array, items: {type: [string, number]}, description: Its values that the vocabulary lacks.}
      required: [value, unknown]
    Attribution:
      type: object
      properties:
        prediction: {type: number}
        total: {type: number, description: "A probability's logit, or else the prediction itself."}
        base: {type: number, description: The mean total of the background rows.}
        shares:
          type: object
          additionalProperties: {type: number}
          description: By feature. With the base they add up to the total.
      required: [prediction, total, base, shares]
    Error: {type: object, properties: {error: {type: string}}, required: [error]}
  securitySchemes:
    token: {type: http, scheme: bearer}
security:
  - token: []
