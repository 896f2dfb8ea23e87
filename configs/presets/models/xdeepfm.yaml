model:
  name: xdeepfm
  dim: 10
  embedding_dropout: 0.0
  linear: {}
  cin: {}
  dnn: {}
