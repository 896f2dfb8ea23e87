# What each key means to a dataset, checkpoint or bundle that does not hold it.
# Never change a line here. When the schema gains a key, add the value that gives the behaviour
# from before the key existed, whatever its default is. `feature` stands for each of `features`,
# and `task`, `join` and `aggregate` for each of `tasks`, `data.joins` and `data.aggregates`.
seed: 0
data:
  format: csv
  train: null
  valid: null
  test: null
  sql: null
  label: label
  positive: null
  negative: null
  threshold: null
  weight: null
  group: null
  position: null
  ids: []
  separator: null
  columns: null
  quoted: true
  encoding: utf-8
  decimal: null
  missing: []
  max_rejected: 0.01
  keep_negatives: 1.0
  split: {by: hash, column: null, format: null, valid: 0.1, test: 0.1, seed: 0,
    whole_groups: false}
  generate: null
  time: null
  time_format: null
  refresh: null
  label_delay: '0'
  backfill: 7d
join: {url: null, format: null, key: null, table_key: null, as_of: null, time_format: null,
  select: null, prefix: '', sql: null, separator: null, columns: null, quoted: true, encoding: utf-8,
  decimal: null, missing: []}
aggregate: {kind: count, by: null, of: null, where: null, window: null, horizon: 30d, length: 20,
  smoothing: 20.0, delay: null}
feature: {kind: categorical, column: null, min_count: null, max_size: null, hash_buckets: null,
  share: null, vectors: null, separator: '|', weight_separator: null, pooling: sum, max_length: null,
  keep: first, encoding: interpolated, buckets: 16, edges: null, part: hour, format: null, of: null,
  missing: [], exact: null, length: null, target: null, legacy: false, dim: null}
task: {label: null, kind: binary, weight: 1.0, given: null, positive: null, negative: null,
  threshold: null}
dataset: {min_count: 2, max_size: 2147483645, shard_rows: 1000000}
model:
  name: xdeepfm
  dim: 10
  embedding_dropout: 0.0
  linear: {fields: null}
  cin:
    fields: null
    layers: [32, 32]
    activation: identity
    bias: false
    split_half: false
    rank: null
    pool_input: false
  dnn:
    fields: null
    layers: [200, 200]
    activation: relu
    dropout: 0.2
    batch_norm: false
  fm: {fields: null}
  attention: {fields: null, units: 16, dropout: 0.0}
  cross: {fields: null, layers: 3, matrix: false}
  trees: {fields: null, count: 30, depth: 5, lr: 0.2, keep_features: false}
  product: inner
  bottom: [64]
  self_attention: {fields: null, layers: 2, heads: 2, units: 16}
  second_dnn: {fields: null, layers: [100], activation: relu, dropout: 0.2, batch_norm: false}
  fusion: {gate: [64], context: [], second_context: [], heads: 1}
  quadratic: {fields: null, layers: 1, gates: 1, dropout: 0.1, batch_norm: false}
  sharing: shared
  experts: {count: 4, own: 1, levels: 2, layers: [64], tower: [32], activation: relu}
train:
  batch_size: 1024
  eval_steps: null
  monitor: auc
  top_k: 10
  ranking_loss: 0.0
  hide_ids: 0.0
  hide_features: null
  least_gain: 0.0
  patience: 3
  plateau_patience: 1
  plateau_factor: 0.3
  clip_norm: 10.0
  average: 0.3
  dense: {optimizer: adam, lr: 0.003, l2: 0.0}
  deep: {optimizer: adagrad, lr: 0.1, l2: null, l1: 0.0, eps: 1.0e-08, init: 0.01, prior: 50.0,
    damping: 0.0}
  wide: {optimizer: adagrad, lr: 0.05, l2: null, l1: 0.0, eps: 1.0e-08, init: 0.0, prior: 10.0,
    damping: 0.0}
  vectors: {frozen: false, lr_factor: 1.0, l2: null}
  start_from: null
  table_dtype: float32
  communication: float32
  precision: float32
