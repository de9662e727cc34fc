# Gradient training: of a plug-in's network, and of a GMM branch if ar.learnable or gmms is true.
# null selects the default for GMMs or for a network, which the comment gives in that order.
gmms: ${ar.learnable}
steps: null # at most: 120, 1000
utterances: 64 # per step
rate: null # AdamW's initial learning rate: 0.04, 0.001
weight_decay: null # the pull towards the initial values: 0.1, 0.01
temperature: null # multiplies the raw score before the loss: 0.1 (1 for the taps alone), 1
frame_stride: null # training reads every nth frame: 4, 1
validation_interval: 20 # steps; 0 turns validation and early stopping off
early_stopping_steps: 100 # stop this long after the lowest validation loss
