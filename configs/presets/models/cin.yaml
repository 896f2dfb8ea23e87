model:
  name: cin
  dim: 10
  embedding_dropout: 0.0
  cin: {}
