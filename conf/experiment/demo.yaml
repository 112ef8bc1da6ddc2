# @package _global_
# A query, its results and the matched points, on real photos. It downloads nothing.
experiment: demo
methods: [copy]
