model:
  name: fm
  dim: 10
  embedding_dropout: 0.0
  linear: {}
  fm: {}
