# @package _global_
# Oxford5k's table on the Paris buildings.
defaults: [oxford5k, _self_]
experiment: paris6k
