"""Picks one option from each list, for the least loss within budgets: a multiple-choice knapsack."""

from collections.abc import Sequence

import numpy as np

Option = tuple[float, Sequence[int]]  # its loss, and what it takes of each budget

_WORST = 1e7  # the solver's tolerances are absolute, so the losses are brought into its range
_SECONDS = 60


def best_options(lists: Sequence[Sequence[Option]], budgets: Sequence[int]) -> list[int] | None:
    """The index of the pick in each list, or None if nothing fits."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    owners = np.repeat(np.arange(len(lists)), [len(options) for options in lists])
    members = owners == np.arange(len(lists))[:, None]
    losses = np.array([loss for options in lists for loss, _ in options]).clip(max=1e100)
    costs = np.array([cost for options in lists for _, cost in options], dtype=np.int64).T
    least = np.stack([costs[:, row].min(1) for row in members], 1)
    costs, room = costs - least[:, owners], np.array(budgets, dtype=np.int64) - least.sum(1)
    units = np.gcd.reduce(costs, axis=1).clip(min=1)
    costs, room = costs // units[:, None], room // units
    picks, scale, margin = None, losses.max(), 0
    while True:
        result = milp(
            (losses / (scale or 1) * 1e3).clip(max=_WORST),
            integrality=np.ones_like(losses),
            bounds=Bounds(0, 1),
            constraints=[LinearConstraint(members, 1, 1), LinearConstraint(costs, ub=room - margin)],
            options={"time_limit": _SECONDS},
        )
        if result.x is None:
            return picks
        taken = result.x > 0.5
        if (costs[:, taken].sum(1) > room).any():  # a pick of 0.999999 has saved a few bits
            margin = 2 * margin + 1
            continue
        picks = [int(taken[row].argmax()) for row in members]
        if not 0 < (total := losses[taken].sum()) < scale / 100:
            return picks
        scale = total
