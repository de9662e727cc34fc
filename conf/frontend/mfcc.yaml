kind: mfcc
filters: null # 24 at 8 kHz, 40 at 16 kHz
window_seconds: 0.025
hop_seconds: 0.01
cepstra: 12 # after c0
