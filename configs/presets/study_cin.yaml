# Lian et al. (2018), third study, with its settings: the CIN's depth, width and activation,
# one at a time.
base: criteo
output: runs/study_cin
model:
  dim: 10
  cin: {layers: [200, 200, 200]}
  dnn: {layers: [400, 400], dropout: 0, batch_norm: false}
train:
  epochs: 100
  batch_size: 4096
  dense: {optimizer: adam, lr: 0.001, l2: 0.0001}
  deep: {optimizer: adam, lr: 0.001, l2: 0.0001}
  wide: {optimizer: adam, lr: 0.001, l2: 0.0001}
sweep:
  - model.cin.layers: [[100], [100, 100], [100, 100, 100], [100, 100, 100, 100]]
    seed: [0, 1, 2]
  - model.cin.layers: [[20, 20, 20], [40, 40, 40], [200, 200, 200]]
    seed: [0, 1, 2]
  - model.cin.layers: [[100, 100, 100]]
    model.cin.activation: [sigmoid, tanh, relu]
    seed: [0, 1, 2]
