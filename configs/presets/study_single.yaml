# Lian et al. (2018), first study, with its settings: single models against the CIN alone.
base: criteo
output: runs/study_single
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
  model.name: [fm, dnn, cross, cin]
  seed: [0, 1, 2]
