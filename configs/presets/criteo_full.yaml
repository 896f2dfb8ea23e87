# BARS's Criteo_x4_001 recipe for the whole Kaggle set.
base: criteo
output: runs/criteo_full
features:
  I1: {encoding: log_squared}
  I2: {encoding: log_squared}
  I3: {encoding: log_squared}
  I4: {encoding: log_squared}
  I5: {encoding: log_squared}
  I6: {encoding: log_squared}
  I7: {encoding: log_squared}
  I8: {encoding: log_squared}
  I9: {encoding: log_squared}
  I10: {encoding: log_squared}
  I11: {encoding: log_squared}
  I12: {encoding: log_squared}
  I13: {encoding: log_squared}
model:
  dim: 16
  cin: {layers: [64, 64, 64]}
  dnn: {layers: [1000, 1000, 1000, 1000, 1000], dropout: 0.2}
train:
  batch_size: 10000
  plateau_factor: 0.1
  dense: {lr: 0.001}
  deep: {l2: 0.0001}
  wide: {l2: 0.0001}
