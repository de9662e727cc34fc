kind: logistic
penalty: 5e-5 # L2, per dimension
