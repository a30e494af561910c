"""Predicting some columns of a log from others, each row by a fit that has not seen it.

Values are standardised and in time order. Neighbouring rows are alike, so whole blocks of time
are held out.
"""

from itertools import pairwise

import numpy as np

from rbtool.data.steps import Array

BLOCKS = 20
_FOLDS, _RIDGE = 5, 1e-4
_WIDTH, _UPDATES, _BATCH_SIZE, _LEARNING_RATE = 48, 800, 128, 0.02


def time_blocks(rows: int) -> Array:
    """Return the number of each row's block."""
    return np.arange(rows) * BLOCKS // rows


def predict_linearly(inputs: Array, targets: Array) -> Array:
    """Predict [rows, targets] by ridge regression."""
    design = np.column_stack([np.ones(len(inputs)), inputs])
    gram = design.T @ design + _RIDGE * len(design) * np.eye(design.shape[1])
    moments, folds = design.T @ targets, time_blocks(len(inputs)) % _FOLDS
    predictions = np.empty(targets.shape)
    for fold in range(_FOLDS):
        own, wanted = design[folds == fold], targets[folds == fold]
        weights = np.linalg.solve(gram - own.T @ own, moments - own.T @ wanted)
        predictions[folds == fold] = own @ weights
    return predictions


def predict(inputs: Array, targets: Array) -> Array:
    """Predict [rows, targets] by a small network and a linear fit, weighted by how each does."""
    is_even, outputs = time_blocks(len(inputs)) % 2 == 0, np.empty(targets.shape)
    for is_seen in (is_even, ~is_even):
        layers = _train(inputs[is_seen].astype(np.float32), targets[is_seen].astype(np.float32))
        outputs[~is_seen] = _forward(layers, inputs[~is_seen])[-1]
    return predict_linearly(np.column_stack([inputs, outputs]), targets)


def _train(inputs: Array, targets: Array) -> list[Array]:
    """Fit a network by Adam, and return its weights and biases in turn."""
    random, layers = np.random.default_rng(0), []
    for before, after in pairwise([inputs.shape[1], _WIDTH, _WIDTH, targets.shape[1]]):
        weight = random.standard_normal((before, after), np.float32) / max(1, before) ** 0.5
        layers += [weight, 0.3 * random.standard_normal(after, np.float32)]
    layers[-2] *= 0.1
    means, squares = ([np.zeros_like(layer) for layer in layers] for _ in range(2))
    for done, rows in enumerate(random.integers(len(inputs), size=(_UPDATES, _BATCH_SIZE))):
        rate = _LEARNING_RATE * min((done + 1) / 30, 1 - done / _UPDATES)
        gradients = _gradients(layers, inputs[rows], targets[rows])
        for layer, mean, square, gradient in zip(layers, means, squares, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (np.square(gradient) - square)
            layer -= rate * mean / (np.sqrt(square) + 1e-6)
    return layers


def _forward(layers: list[Array], inputs: Array) -> list[Array]:
    """Return what each layer was given, and then the outputs."""
    values = [inputs]
    for depth in range(0, len(layers), 2):
        sums = values[-1] @ layers[depth] + layers[depth + 1]
        values.append(np.tanh(sums) if depth + 2 < len(layers) else sums)
    return values


def _gradients(layers: list[Array], inputs: Array, targets: Array) -> list[Array]:
    """Return the gradient of the squared error at each weight and bias."""
    *given, outputs = _forward(layers, inputs)
    error, gradients = outputs - targets, list[Array]()
    for depth in reversed(range(len(given))):
        gradients[:0] = given[depth].T @ error, error.sum(0)
        if depth:
            error = error @ layers[2 * depth].T * (1 - np.square(given[depth]))
    return gradients
