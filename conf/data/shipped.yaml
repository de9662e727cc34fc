# @package _global_
# The training corpora of the shipped models. `python -m recipes.corpora` writes corpora_dir.
corpora_dir: ???
corpus_weights: [1, 2, 1, 1, 0.3, 1, 0.25]

data:
  kind: manifest
  path:
    - ${corpora_dir}/emodb/train.csv
    - ${corpora_dir}/cremad/train.csv
    - ${corpora_dir}/banglaser/train.csv
    - ${corpora_dir}/resd/train.csv
    - ${corpora_dir}/speechocean/train.csv
    - ${corpora_dir}/harper/train.csv
    - ${corpora_dir}/esc10/train.csv
  positive: null
  label_column: null
