"""Functions of finance, and their arguments."""

import math

import numpy as np
from scipy.special import erf

from .arguments import call_with, odd

TAX_BRACKETS = [(0, 0.10), (11_600, 0.12), (47_150, 0.22), (100_525, 0.24), (191_950, 0.32), (243_725, 0.35)]


def norm_cdf(x):
    return 0.5 * (1.0 + erf(x / math.sqrt(2.0)))


def black_scholes(S, K, T, r=0.03, sigma=0.25):
    """Prices of European calls and puts."""
    d1 = (np.log(S / K) + (r + 0.5 * sigma**2) * T) / (sigma * np.sqrt(T))
    d2 = d1 - sigma * np.sqrt(T)
    discounted = K * np.exp(-r * T)
    call = S * norm_cdf(d1) - discounted * norm_cdf(d2)
    put = call - S + discounted
    return call, put


def monthly_payment(principal, annual_rate, years):
    rate = annual_rate / 12
    n = years * 12
    payment = np.empty_like(principal)
    free = rate == 0
    payment[free] = principal[free] / n[free]
    r = rate[~free]
    payment[~free] = principal[~free] * r / (1 - (1 + r) ** -n[~free])
    return payment


def income_tax(income, deduction=14_600):
    taxable = np.maximum(income - deduction, 0)
    tax = np.zeros_like(taxable)
    uppers = [low for low, _ in TAX_BRACKETS[1:]] + [np.inf]
    for (low, rate), high in zip(TAX_BRACKETS, uppers, strict=True):
        tax += rate * (np.clip(taxable, low, high) - low)
    return tax


def return_stats(prices, periods=252, risk_free=0.02):
    """Annualised figures for each column of a table of daily prices."""
    returns = np.diff(np.log(prices), axis=0)
    mean = returns.mean(axis=0) * periods
    vol = returns.std(axis=0, ddof=1) * np.sqrt(periods)
    return {"mean": mean, "vol": vol, "sharpe": (mean - risk_free) / vol, "worst": returns.min(axis=0)}


# Arguments


def _options(rng, n):
    n = odd(n)
    spot = rng.uniform(20, 200, n)
    return call_with(spot, spot * rng.uniform(0.85, 1.15, n), rng.uniform(0.25, 3, n), r=0.04, sigma=0.3)


def _loans(rng, n):
    n = odd(n)
    rate = np.where(rng.random(n) < 0.05, 0, rng.uniform(0.02, 0.12, n))
    return call_with(rng.uniform(5e3, 8e5, n), rate, rng.choice([5, 10, 15, 30], n))


def _prices(rng, n):
    steps = rng.normal(0, 0.015, (odd(n / 23), 23))
    days = np.arange(len(steps))[:, None]
    return call_with(rng.uniform(10, 90, 23) * np.exp(steps + 0.5 * days / len(steps)), risk_free=0.0)


CASES = [
    (black_scholes, _options),
    (monthly_payment, _loans),
    (income_tax, lambda rng, n: call_with(rng.lognormal(11, 0.8, odd(n)))),
    (return_stats, _prices),
]
