kind: cremad
root: ???
positive: null # the labels of the target class; null is anger
label_column: null # only emotion
