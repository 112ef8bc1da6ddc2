# The carvings paper: the GIST baseline.
gist:
  _target_: tensorret.extract.gist.Gist
nearest:
  _target_: tensorret.retrieve.vectors.NearestVectors
  field: gist
