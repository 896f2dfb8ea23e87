# BARS's Avazu_x4_001 recipe for the whole Kaggle set.
base: avazu
output: runs/avazu_full
dataset:
  min_count: 2
model:
  dim: 16
  cin: {layers: [276]}
  dnn: {layers: [500, 500, 500], dropout: 0}
train:
  batch_size: 10000
  plateau_factor: 0.1
  dense: {lr: 0.001}
  deep: {l2: 0}
  wide: {l2: 0}
