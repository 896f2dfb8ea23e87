# A generated click log with planted first-, second- and third-order effects.
output: runs/demo
data:
  generate: 200000
  train: ${output}/generated/train.csv
  valid: ${output}/generated/valid.csv
  test: ${output}/generated/test.csv
  label: clicked
features:
  user: {kind: categorical}
  item: {kind: categorical}
  site: {kind: categorical}
  segment: {kind: categorical}
  device: {kind: categorical}
  slot: {kind: categorical}
  daypart: {kind: categorical}
  browser: {kind: categorical}
  tags: {kind: multi}
  price: {kind: numeric}
train:
  nproc: 2
  epochs: 8  # the third-order effect takes up to four, depending on the seed and rounding
