model:
  name: dnn
  dim: 10
  embedding_dropout: 0.0
  dnn: {}
