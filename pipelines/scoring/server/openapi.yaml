# The part of the server's OpenAPI description that is the same for every model. `describe_api` in
# endpoints.py fills in each null and each empty `properties`, and removes `x-shared`.
openapi: 3.1.0
info: {title: null, version: null}

x-shared:
  task_arrays: &task_arrays {type: object, properties: {}, required: []}
  task_numbers: &task_numbers {type: object, properties: {}, required: []}
  blend: &blend {type: object, properties: {}, required: []}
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
                rows: {type: array, items: {$ref: "#/components/schemas/Row"}, maxItems: 10000}
              required: [rows]
              additionalProperties: false
      responses:
        "200":
          description: *score
          content:
            application/json:
              schema:
                type: object
                properties:
                  version: {type: string}
                  probability: {type: array, items: {type: number}}
                  tasks: *task_arrays
                required: [version, probability, tasks]
        <<: *errors
  /rank:
    post:
      operationId: rank
      summary: &rank The likeliest candidates first. Give each column in the context or in the candidates.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                context: {$ref: "#/components/schemas/Columns"}
                candidates: {type: array, items: {$ref: "#/components/schemas/Columns"}, maxItems: 10000}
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
    Error: {type: object, properties: {error: {type: string}}, required: [error]}
  securitySchemes:
    token: {type: http, scheme: bearer}
security:
  - token: []
