# Lian et al. (2018), first study: single models against the CIN alone.
base: criteo
output: runs/study_single
sweep:
  model.name: [fm, dnn, cin]
  seed: [0, 1, 2]
