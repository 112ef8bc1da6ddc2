# The carvings paper: dense_bow, then its re-ranker as published on the top 100.
defaults: [dense_bow]
patches:
  _target_: tensorret.extract.patches.ForegroundPatches
neti:
  _target_: tensorret.rerank.neti.NetiNeti
