# Frappe (Baltrunas et al.) in libfm form: ten entries a row, and an entry's place is its field.
output: runs/frappe
data:
  format: libsvm
features:
  user: {kind: categorical, column: 1}
  item: {kind: categorical, column: 2}
  daytime: {kind: categorical, column: 3}
  weekday: {kind: categorical, column: 4}
  weekend: {kind: categorical, column: 5}
  homework: {kind: categorical, column: 6}
  cost: {kind: categorical, column: 7}
  weather: {kind: categorical, column: 8}
  country: {kind: categorical, column: 9}
  city: {kind: categorical, column: 10}
dataset:
  min_count: 1
by_model:
  xdeepfm:
    model:
      dnn: {batch_norm: true}  # which is what lets the tables take so strong an L2
    train:
      dense: {lr: 0.001}
      deep: {lr: 0.01, l2: 0.1}
      wide: {l2: 0.1}
