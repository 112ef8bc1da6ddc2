# The copy paper: match BiSIFT codes against every image.
defaults: [sift]
match:
  field: bisift
