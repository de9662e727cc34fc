# @package _global_
# The papers' features, summed up over the utterance for a logistic back end.
defaults:
  - override /augment: loud

name: compact

calibration_folds: corpus
false_alarms: 0.04
copy_weight: 0.03 # more would blur what clean speech shows

detector:
  sample_rate: 8000
  speech_only: true
  vad:
    adapt_to_noise: true
  branches:
    summary:
      frontend: {kind: summary}
      backend: {kind: logistic, penalty: 2e-5}
