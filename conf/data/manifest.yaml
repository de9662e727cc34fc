kind: manifest
path: ??? # one CSV or a list
positive: null # the labels of the target class; null is the usual labels of anger
label_column: null # null is emotion or label
