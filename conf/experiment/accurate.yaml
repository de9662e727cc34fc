# @package _global_
# A frozen Whisper encoder, pooled into a logistic back end.
defaults:
  - override /augment: loud

name: accurate

calibration_folds: corpus
false_alarms: 0.04

detector:
  sample_rate: 16000
  lowest_sample_rate: 8000
  speech_only: true
  vad:
    adapt_to_noise: true
  branches:
    encoder:
      frontend: {kind: encoder, model: openai/whisper-small, layers: [3, 5, 7]}
      backend: {kind: logistic, penalty: 5e-5}
