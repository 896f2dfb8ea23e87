# Lian et al. (2018), second study, with its settings: models that combine explicit and implicit
# interactions. Its PNN is the better of the two here.
base: criteo
output: runs/study_combined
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
by_model:
  pnn:
    model:
      dnn: {dropout: 0.5}
    train: {dense: {l2: 0}, deep: {l2: 0}}
sweep:
  - model.name: [lr, fm, dnn, dcn, wide_deep, deepfm, xdeepfm]
    seed: [0, 1, 2]
  - model.name: [pnn]
    model.product: [inner, outer]
    seed: [0, 1, 2]
