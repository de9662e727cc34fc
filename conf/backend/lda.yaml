kind: lda
shrinkage: 0.5 # the weight of the diagonal in the covariance
