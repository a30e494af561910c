"""Picking whole episodes out of a dataset."""

from collections.abc import Collection

import numpy as np

from rbtool.analysis.walking import walk
from rbtool.data.dataset import Dataset
from rbtool.data.steps import Array, Key, Steps, concatenate, take_rows
from rbtool.errors import InputError

ROW: Key = ()
"""Under this key, which no field has, each step's row number."""


def episode_steps(dataset: Dataset, number: int) -> Steps:
    """One episode, counted from 0 in the order in which they begin."""
    parts, known = [], 0
    for chunk in walk(dataset):
        if chunk.links is None:
            break
        known = max(known, int(chunk.links.episodes.max()) + 1)
        rows = np.flatnonzero(chunk.links.episodes == number)
        if len(rows):
            parts.append({ROW: chunk.first_row + rows} | take_rows(chunk.steps, rows))
            if chunk.links.ends[rows[-1]]:
                break
    if not parts:
        fix = f"Choose from 0 to {known - 1}." if known else "Its rows form no episodes."
        raise InputError(f"{dataset.path} has no episode {number}. {fix}")
    return concatenate(parts)


def thinned_episodes(
    dataset: Dataset, numbers: Collection[int], strides: Array
) -> dict[int, Steps]:
    """Every so many steps of some episodes, with their step numbers under `ROW`."""
    parts: dict[int, list[Steps]] = {number: [] for number in numbers}
    for chunk in walk(dataset):
        if (links := chunk.links) is not None:
            for number, stride in zip(numbers, strides, strict=True):
                rows = np.flatnonzero((links.episodes == number) & (links.positions % stride == 0))
                parts[number].append({ROW: links.positions[rows]} | take_rows(chunk.steps, rows))
    return {number: concatenate(own) for number, own in parts.items()}
