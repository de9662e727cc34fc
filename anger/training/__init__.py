"""Training and scoring of folds. The only package that imports Lightning."""
