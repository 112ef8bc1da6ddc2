# @package _global_
# Revisited Oxford, under its Easy, Medium and Hard protocols.
experiment: roxford5k
methods: [bovw, bovw_bisift, instance]
