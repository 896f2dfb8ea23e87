# GroupLens' MovieLens 100K, joined with its users and films. The label is a rating of 4 or more.
output: runs/movielens
features:
  user_id: {kind: categorical}
  age: {kind: categorical}
  gender: {kind: categorical}
  occupation: {kind: categorical}
  zip: {kind: categorical}
  movie_id: {kind: categorical}
  release_date: {kind: categorical}
  genres: {kind: multi}
by_model:
  xdeepfm:
    train:
      epochs: 30
      dense: {lr: 0.001}
      deep: {lr: 0.05, l2: 0.003}
      wide: {l2: 0.0001}
