"""Spending a number of bytes where they lower the error most."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)
Choice = TypeVar("Choice", bound=Hashable)


def allocate(
    choices: Mapping[Name, Mapping[Choice, tuple[int, float]]], budget: float
) -> dict[Name, Choice]:
    """One choice for each name, given each choice's size and error, within `budget` in all.

    From the smallest choices, it takes the step that gains most for its size, while any fits.

    >>> allocate({"a": {4: (4, 9.0), 8: (8, 0.0)}, "b": {4: (4, 1.0), 8: (8, 0.0)}}, 12)
    {'a': 8, 'b': 4}
    """
    chosen = {name: min(own, key=own.__getitem__) for name, own in choices.items()}
    spare = budget - sum(choices[name][choice][0] for name, choice in chosen.items())
    if spare < 0:
        raise ValueError(f"budget={budget} is too small; the least is {budget - spare}")

    def best_step(name: Name) -> tuple[float, int, Choice]:
        size, error = choices[name][chosen[name]]
        steps = [
            ((error - other_error) / (other_size - size), other_size - size, other)
            for other, (other_size, other_error) in choices[name].items()
            if 0 < other_size - size <= spare and other_error < error
        ]
        return max(steps, key=lambda step: step[0], default=(0.0, 0, chosen[name]))

    steps = {name: best_step(name) for name in choices}
    while steps:
        name = max(steps, key=lambda name: steps[name][0])
        _, growth, choice = steps[name]
        if growth <= spare:  # Else it was found when there was more to spare.
            chosen[name], spare = choice, spare - growth
        steps[name] = best_step(name)
        if growth == 0:
            del steps[name]
    return chosen
