kind: rasta_mfcc
filters: 24
low: 300 # Hz
high: 3400
fft_size: 512
pole: 0.94
window_seconds: 0.0256
hop_seconds: 0.01
cepstra: 12 # after c0
