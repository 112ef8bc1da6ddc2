# Other photos of the same object or place, helped by a pretrained backbone.
defaults: [instance]
backbone:
  _target_: tensorret.extract.backbone.Backbone
nearest:
  _target_: tensorret.retrieve.vectors.NearestVectors
  field: backbone
  weight: 0.003  # ASMK* scores are far smaller than cosines
diffuse:
  first_share: 0.1
