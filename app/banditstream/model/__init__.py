"""The mathematics of one bandit: arrays in and arrays out, with no keys, partitions or stores.

The linear predictor is a sum of Gaussian effects (`effects`). Those over contexts are trees that
`forest` solves, and those over time are `periods` that `chains` solves. `likelihoods` turns the
`samples` of a cell into Gaussian evidence, and `posterior` is what a policy reads.
"""
