# @package _global_
# Revisited Paris, under its Easy, Medium and Hard protocols.
defaults: [roxford5k, _self_]
experiment: rparis6k
