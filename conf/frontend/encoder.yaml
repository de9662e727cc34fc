# @package _global_
frontend:
  kind: encoder
  model: openai/whisper-small
  layers: [3, 5, 7]

ar:
  r: 0 # one vector per utterance leaves nothing to filter
