# The copy paper: bag of visual words.
local:
  _target_: tensorret.extract.local.LocalFeatures
  codes: [bisift, bigoh]
words:
  _target_: tensorret.retrieve.bovw.BagOfWords
