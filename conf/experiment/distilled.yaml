# @package _global_
# The features of `compact`, with a back end that imitates `accurate`.
defaults:
  - override /augment: calls

name: distilled

calibration_folds: corpus
false_alarms: 0.04

teacher:
  sample_rate: 16000
  frontend: {kind: encoder, model: openai/whisper-small, layers: [3, 5, 7]}
  backend: {kind: logistic, penalty: 5e-5}

detector:
  sample_rate: 8000
  speech_only: true
  branches:
    summary:
      frontend: {kind: summary}
      backend: {kind: distilled, units: 128, steps: 700, noise: 0.7}
