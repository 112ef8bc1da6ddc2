# Other photos of the same object or place, with no pretrained weights.
local:
  _target_: tensorret.extract.local.LocalFeatures
  response: hessian
  upright: true
words:
  _target_: tensorret.retrieve.asmk.ASMK
verify:
  _target_: tensorret.rerank.verification.Verification
diffuse:
  _target_: tensorret.rerank.diffusion.Diffusion
