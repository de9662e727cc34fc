# @package _global_
frontend:
  kind: prosody

ar:
  r: 0 # one vector per utterance leaves nothing to filter
