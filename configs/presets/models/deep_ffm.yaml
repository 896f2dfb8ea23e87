model:
  name: deep_ffm
  dim: 4
  embedding_dropout: 0.0
  linear: {}
  fm: {}
  dnn: {}
