# The copy paper: match BIG-OH codes against every image.
defaults: [sift]
match:
  field: bigoh
