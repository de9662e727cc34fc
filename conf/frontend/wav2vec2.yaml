# @package _global_
frontend:
  kind: self_supervised
  model: facebook/wav2vec2-base-960h
  layers: null # a list, counting from 1; null is the middle layer

ar:
  r: 0 # each frame already depends on the whole utterance
