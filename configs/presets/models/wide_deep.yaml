model:
  name: wide_deep
  dim: 10
  embedding_dropout: 0.0
  linear: {}
  dnn: {}
train:
  wide: {optimizer: ftrl}
  deep: {optimizer: adagrad}
  dense: {optimizer: adagrad, lr: 0.01}
