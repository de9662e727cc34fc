kind: lp_mfcc
filters: null # 24 at 8 kHz, 40 at 16 kHz
order: null # 12 at 8 kHz, 20 at 16 kHz
window_seconds: 0.025
hop_seconds: 0.01
cepstra: 12 # after c0
