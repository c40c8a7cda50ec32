"""Policies, which choose among the allowed actions, given the posterior."""

from banditstream.policies.bayes_ucb import BayesUcb
from banditstream.policies.epsilon_greedy import EpsilonGreedy
from banditstream.policies.gittins import Gittins
from banditstream.policies.policy import Policy
from banditstream.policies.thompson import Thompson
from banditstream.policies.ucb1 import Ucb1
from banditstream.policies.uniform import Uniform

POLICIES: dict[str, type[Policy]] = {
    "thompson": Thompson,
    "bayes_ucb": BayesUcb,
    "ucb1": Ucb1,
    "epsilon_greedy": EpsilonGreedy,
    "gittins": Gittins,
    "uniform": Uniform,
}
