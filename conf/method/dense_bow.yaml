# The carvings paper: the baseline of dense SIFT in 1,000 words.
dense:
  _target_: tensorret.extract.dense_sift.DenseSift
words:
  _target_: tensorret.retrieve.bovw.BagOfWords
  field: dense_sift
  words: 1000
  root: false
  idf: false
  tf_power: 1.0
