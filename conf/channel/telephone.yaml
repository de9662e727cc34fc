codec: gsm # or ulaw, alaw, amr, pcm
noise_dir: null
snr_definition: whole # or active, band, segmental
train: telephone
test: null # a list of conditions; null is all of them
conditions:
  telephone: {}
