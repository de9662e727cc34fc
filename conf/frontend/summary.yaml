# @package _global_
frontend:
  kind: summary
  units: 512

ar:
  r: 0 # one vector per utterance leaves nothing to filter
