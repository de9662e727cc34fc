kind: emodb
root: null # downloaded into the cache if not given
positive: null # the labels of the target class; null is anger
label_column: null # only emotion
