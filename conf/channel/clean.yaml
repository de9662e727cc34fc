codec: null # gsm, ulaw, alaw, amr or pcm; null leaves the recording's band and rate
noise_dir: null
snr_definition: whole # or active, band, segmental
train: clean
test: null # a list of conditions; null is all of them
conditions:
  clean: {}
