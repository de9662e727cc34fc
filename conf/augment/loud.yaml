# More copies in louder noise: for a small corpus, or for noisy test conditions.
defaults:
  - calls

copies: 6
crop: 0.15
noise: 0.9
snr_db: [-14, 10]
telephone: 0.5
