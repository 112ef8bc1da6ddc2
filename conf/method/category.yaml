# The same kind of thing, by a pretrained backbone.
backbone:
  _target_: tensorret.extract.backbone.Backbone
  max_side: 224
nearest:
  _target_: tensorret.retrieve.vectors.NearestVectors
  field: backbone
expansion:
  _target_: tensorret.rerank.vector_expansion.VectorExpansion
