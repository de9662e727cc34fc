# @package _global_
# The recipe of the shipped model `accurate`.
defaults:
  - accurate
  - override /data: shipped
  - override /channel: telephone
  - override /augment: calls # loud noise costs recall on unseen corpora
  - _self_

augment:
  sounds_dir: ${corpora_dir}/sounds
  codecs: [gsm, ulaw, alaw, mp3_8kbps, mp3_16kbps, opus_6kbps, opus_12kbps]

detector:
  vad:
    adapt_to_noise: false # calls can hold noise without speech
