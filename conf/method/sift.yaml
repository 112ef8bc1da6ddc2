# The copy paper: match byte SIFT against every image.
local:
  _target_: tensorret.extract.local.LocalFeatures
  codes: [bisift, bigoh]
match:
  _target_: tensorret.rerank.matching.MatchCount
  field: sift
  one_to_one: true
