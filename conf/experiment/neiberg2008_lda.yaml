# @package _global_
# Neiberg and Elenius 2008, System 1: classic features, forward selection and LDA.
name: neiberg2008_lda

detector:
  sample_rate: 8000
  branches:
    selected:
      frontend: {kind: prosody}
      backend: {kind: lda}
    # The feature sets of the paper's Table 4: reported, but not part of the score.
    voice:
      frontend: {kind: prosody}
      backend: {kind: lda, feature_set: voice}
      weight: 0
    intensity:
      frontend: {kind: prosody}
      backend: {kind: lda, feature_set: intensity}
      weight: 0
    duration:
      frontend: {kind: prosody}
      backend: {kind: lda, feature_set: duration}
      weight: 0
    f0:
      frontend: {kind: prosody}
      backend: {kind: lda, feature_set: f0}
      weight: 0
