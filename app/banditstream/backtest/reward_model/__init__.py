"""A Bayesian model of the rewards of a whole log, which is independent of every candidate.

`covariates` and `arms` turn decisions into `variables`, and `effects` turns those into a matrix.
`regression` fits it for one of the `families`. `model` joins these and adds any `peaks`, and
`misfit` checks the fit.

A learner's posterior cannot serve: it is of one context at a time and of the present only, and it
shares the assumptions of the configuration that is being judged.
"""
