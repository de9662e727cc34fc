# Synthetic voices: for trying the commands, not for conclusions.
kind: demo
seed: 0
speakers: 6
utterances: 24 # per speaker
positive: null # the labels of the target class; null is anger
label_column: null # only emotion
