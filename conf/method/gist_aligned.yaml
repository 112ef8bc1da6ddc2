# gist, then the carvings paper's two metrics on patches that correspond. No labels, no pretrained weights.
defaults: [gist]
grid:
  _target_: tensorret.extract.patches.HogGrid
aligned:
  _target_: tensorret.rerank.aligned.AlignedPatches
