"""The curves of the benchmark's own scenarios, in the manner of `simulation.curves`."""

import numpy as np
from scipy.special import expit, ndtr

from banditstream.simulation.curves import split_latents


def compute_two_segment_demand(latents, positions):
    """Two customer segments with different price thresholds, so that profit has two peaks."""
    mix, low_threshold, high_threshold, _ = split_latents(latents)
    low_demand = expit((0.25 * np.exp(0.2 * low_threshold) - positions) / 0.04)
    high_demand = expit((0.7 * np.exp(0.15 * high_threshold) - positions) / 0.06)
    fraction = expit(0.4 + 0.6 * mix)
    return 0.45 * (fraction * low_demand + (1 - fraction) * high_demand)


def compute_linear_demand(latents, positions):
    """Demand that is linear up to the price at which it ends."""
    volume, wealth, _, _ = split_latents(latents)
    end = 0.9 * np.exp(0.25 * wealth)
    return 2 * np.exp(0.6 * volume) * np.maximum(1 - positions / end, 0.01)


def compute_heavy_tailed_win_rates(latents, positions):
    """Log-logistic rival bids, and some auctions that cannot be won."""
    access, wealth, heterogeneity, _ = split_latents(latents)
    beats = expit((positions - 0.5 - 0.1 * wealth) / (0.08 * np.exp(0.25 * heterogeneity)))
    return expit(1 + 0.5 * access) * beats


def compute_list_price_demand(latents, positions):
    """Logit demand from 0.8 to 1.3 times a list price that is about right."""
    interest, wealth, loyalty, _ = split_latents(latents)
    markup = 0.5 * positions - 0.2 - 0.08 * wealth
    return expit(-0.8 + 0.3 * interest - 3.3 * np.exp(0.25 * loyalty) * markup)


def compute_narrow_win_rates(latents, positions):
    """Log-normal rival bids, of which a range from 1.2 to 2.4 covers only the middle."""
    _, wealth, heterogeneity, _ = split_latents(latents)
    median, dispersion = 1.6 * np.exp(0.25 * wealth), 0.5 * np.exp(0.2 * heterogeneity)
    return ndtr(np.log(1.2 * (1 + positions) / median) / dispersion)


def compute_sharp_peak(latents, positions):
    """A sharp peak, in the hundreds."""
    level, location, width, _ = split_latents(latents)
    distance = np.abs(positions - expit(0.6 + 0.5 * location)) / (0.25 * np.exp(0.2 * width))
    return 400 + 40 * level + 150 * np.exp(-distance)


def compute_throughput(latents, positions):
    """The universal scalability law: threads help until they contend."""
    speed, contention, crosstalk, _ = split_latents(latents)
    threads = 256**positions
    queueing = 0.04 * np.exp(0.5 * contention) * (threads - 1)
    coherency_delay = 0.002 * np.exp(0.9 * crosstalk) * threads * (threads - 1)
    return 900 * np.exp(0.4 * speed) * threads / (1 + queueing + coherency_delay)


def compute_subscription_rates(latents, positions):
    """Weibull willingness to pay, over prices that span a factor of 20."""
    interest, wealth, heterogeneity, _ = split_latents(latents)
    relative_price = 20**positions / (7 * np.exp(0.4 * wealth))
    return expit(-0.8 + 0.4 * interest) * np.exp(
        -(relative_price ** (1.6 * np.exp(0.2 * heterogeneity)))
    )


def compute_room_bookings(latents, positions):
    """Logit demand against a competitor's price."""
    size, competitor, loyalty, _ = split_latents(latents)
    price_gap = 0.4 + 0.12 * competitor - positions
    return 1.5 * np.exp(0.5 * size) * expit(price_gap / (0.15 * np.exp(0.2 * loyalty)))


def compute_crop_yield(latents, positions):
    """Mitscherlich's diminishing returns, less the price of the fertiliser."""
    soil, need, response, _ = split_latents(latents)
    gain = 1 - np.exp(-positions / (0.25 * np.exp(0.4 * need)))
    return 5 * np.exp(0.1 * soil) + 4 * np.exp(0.2 * response) * gain - 3 * positions


def compute_gumbel_win_rates(latents, positions):
    """The highest of many rival bids."""
    _, wealth, heterogeneity, _ = split_latents(latents)
    bid_gap = positions - 0.3 * np.exp(0.3 * wealth)
    return np.exp(-np.exp(-bid_gap / (0.1 * np.exp(0.3 * heterogeneity))))


def compute_order_values(latents, arms):
    appeal, wealth = np.take_along_axis(latents, arms, axis=1), latents[:, -1:]
    return 60 * np.exp(0.15 * appeal + 0.3 * wealth)


def compute_constant_elasticity_demand(latents, positions):
    """Units fall as a power of the price, which spans a factor of 4."""
    volume, elasticity, _, _ = split_latents(latents)
    return 3 * np.exp(0.5 * volume) * 4 ** (-positions * (1.3 + np.exp(0.35 * elasticity)))


def compute_acceptance_rates(latents, positions):
    """A seller takes an offer above a normally distributed reserve, if still there."""
    availability, reserve, heterogeneity, _ = split_latents(latents)
    z_scores = (positions - 0.45 - 0.1 * reserve) / (0.18 * np.exp(0.2 * heterogeneity))
    return expit(0.3 + 0.4 * availability) * ndtr(z_scores)


def compute_open_rates(latents, positions):
    """A Gaussian peak in the log odds around the best delay, over a baseline."""
    loyalty, location, width, _ = split_latents(latents)
    distance = (positions - expit(-0.5 + 0.5 * location)) / (0.2 * np.exp(0.2 * width))
    return expit(-1.8 + 0.4 * loyalty + 1.1 * np.exp(-(distance**2) / 2))


def compute_newsvendor_profit(latents, positions):
    """Sales of stock against logistic demand, less what the stock costs."""
    demand, heterogeneity, expense, _ = split_latents(latents)
    middle, width = 0.45 * np.exp(0.25 * demand), 0.08 * np.exp(0.2 * heterogeneity)
    sold = positions - width * np.logaddexp(0, (positions - middle) / width)
    return 200 + 1000 * (sold - 0.8 * expit(0.4 * expense) * positions)


def compute_loan_take_up(latents, positions):
    """Logit take-up of an interest rate."""
    need, competitor, heterogeneity, _ = split_latents(latents)
    price_gap = (0.35 + 0.1 * competitor - positions) / (0.14 * np.exp(0.25 * heterogeneity))
    return expit(0.4 * need - 0.5) * expit(price_gap)


def compute_reaction_yield(latents, positions):
    """Heat speeds a reaction until it destroys the catalyst."""
    purity, energy, stability, _ = split_latents(latents)
    speed = np.exp(2 * np.exp(0.2 * energy) * positions)
    return 12 * np.exp(0.2 * purity) * speed * expit((0.65 + 0.08 * stability - positions) / 0.09)


def compute_items_added(latents, arms):
    appeal, footfall = np.take_along_axis(latents, arms, axis=1), latents[:, -1:]
    return 0.8 * np.exp(0.25 * appeal + 0.5 * footfall)


def compute_minutes_watched(latents, arms):
    appeal, leisure = np.take_along_axis(latents, arms, axis=1), latents[:, -1:]
    return 30 + 3 * appeal + 6 * leisure
