# Is this an edited copy of one of my images? No pretrained weights.
local:
  _target_: tensorret.extract.local.LocalFeatures
  response: hessian
  max_side: 640
  min_side: 480
  keypoints: 1200
  threshold: 0.7
  scale_bias: 0.5
  mirror_invariant: true
thumbnail:
  _target_: tensorret.extract.thumbnail.Thumbnail
  max_side: 640
words:
  _target_: tensorret.retrieve.asmk.ASMK
identical:
  _target_: tensorret.retrieve.identical.Identical
verify:
  _target_: tensorret.rerank.copies.CopyCheck
