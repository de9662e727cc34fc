# It needs a `teacher`, as in experiment=distilled.
kind: distilled
units: 128
steps: 700
noise: 0.7
