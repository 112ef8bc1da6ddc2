# The carvings paper: gist, then its re-ranker as published on the top 100.
defaults: [gist]
patches:
  _target_: tensorret.extract.patches.ForegroundPatches
neti:
  _target_: tensorret.rerank.neti.NetiNeti
