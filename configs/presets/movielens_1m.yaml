# MovieLens 1M, joined with its users and films. Ratings of 3 are left out, and 4 or 5 is `liked`.
output: runs/movielens_1m
data:
  label: liked
features:
  user: {kind: categorical}
  gender: {kind: categorical}
  age: {kind: categorical}
  occupation: {kind: categorical}
  film: {kind: categorical}
  year: {kind: categorical}
  genres: {kind: multi, pooling: mean}
dataset:
  min_count: 1
model:
  name: qnn
by_model:
  qnn:
    model:
      dim: 32
      quadratic: {batch_norm: true}  # which is what lets the tables take so strong an L2
    train:
      epochs: 40
      patience: 2
      batch_size: 4096
      dense: {lr: 0.005}
      deep: {lr: 0.025, l2: 0.008}
      wide: {l2: 0.0001}
