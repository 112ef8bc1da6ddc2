# The copy paper: bag of visual words, then match byte SIFT against the top 30.
defaults: [bovw, sift]
match:
  depth: 30
