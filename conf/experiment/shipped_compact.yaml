# @package _global_
# The recipe of the shipped model `compact`.
defaults:
  - distilled
  - override /data: shipped
  - override /channel: telephone
  - _self_

name: compact

augment:
  sounds_dir: ${corpora_dir}/sounds
  codecs: [gsm, ulaw, alaw, mp3_8kbps, mp3_16kbps, opus_6kbps, opus_12kbps]

teacher:
  student_copy: # few of the other copies have a low-rate codec without noise
    crop: 0
    speed: 0
    reverb: 0
    noise: 0
    packet_loss: 0
    telephone: 1
    codecs: [mp3_8kbps, mp3_16kbps, opus_6kbps, opus_12kbps]

false_alarms: 0.03 # at 0.04, over 3% of polite callers are flagged
corpus_weights: [1, 2, 1, 1, 0.3, 3, 0.25] # real lines need more weight than in `accurate`
