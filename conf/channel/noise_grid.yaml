codec: gsm # or ulaw, alaw, amr, pcm
noise_dir: ??? # holds NOISEX-92's recordings, as .wav or .mat
snr_definition: whole # or active, band, segmental
train: car30
test: null # a list of conditions; null is all of them
conditions:
  car30: {noise: volvo, snr: 30}
  car0: {noise: volvo, snr: 0}
  factory10: {noise: factory1, snr: 10}
  factory0: {noise: factory1, snr: 0}
  factory-10: {noise: factory1, snr: -10}
  babble10: {noise: babble, snr: 10}
  babble0: {noise: babble, snr: 0}
  babble-10: {noise: babble, snr: -10}
