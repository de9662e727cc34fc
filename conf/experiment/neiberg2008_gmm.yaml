# @package _global_
# Neiberg and Elenius 2008, System 2: two filter banks, whose log-likelihoods are added.
name: neiberg2008_gmm

ar:
  r: 0

gmm:
  components: 512
  iterations: 10
  relevance: 16

detector:
  sample_rate: 8000
  branches:
    high_bank:
      frontend: {kind: rasta_mfcc, filters: 24, low: 300, high: 3400, fft_size: 256}
      ar: ${ar}
      backend: ${gmm}
    low_bank:
      frontend: {kind: rasta_mfcc, filters: 48, low: 20, high: 600, fft_size: 1024}
      ar: ${ar}
      backend: ${gmm}
