# Extra copies of the training speech. Each change has a probability, and a range to draw from.
copies: 2
crop: 0.25
crop_seconds: [0.5, 1.5]
speed: 0.5
speed_factor: [0.85, 1.15]
reverb: 0.3
reverb_seconds: [0.1, 0.7]
direct_db: [0, 15]
noise: 0.75 # coloured noise, babble or one of the sounds, equally often
snr_db: [-12, 18]
sounds_dir: null
colour: 0.7
colour_db: [0, 6]
gain: 0.5
gain_db: [-20, 6]
telephone: 0.7
codecs: [gsm, ulaw, alaw]
packet_loss: 0.1
lost_share: [0.01, 0.1]
