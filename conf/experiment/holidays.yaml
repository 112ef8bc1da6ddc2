# @package _global_
# INRIA Holidays: the first photo of each scene queries the rest.
experiment: holidays
methods: [bovw, bovw_bisift, instance]
