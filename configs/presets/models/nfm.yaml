model:
  name: nfm
  dim: 10
  embedding_dropout: 0.0
  linear: {}
  dnn: {}
