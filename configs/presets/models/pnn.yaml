model:
  name: pnn
  dim: 10
  embedding_dropout: 0.0
  product: inner
  dnn: {}
