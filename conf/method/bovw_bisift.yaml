# The copy paper: bag of visual words, then match BiSIFT codes against the top 30.
defaults: [bovw_sift]
match:
  field: bisift
