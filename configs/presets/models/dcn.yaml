model:
  name: dcn
  dim: 10
  embedding_dropout: 0.0
  cross: {}
  dnn: {}
