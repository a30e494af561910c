"""Predicting some columns of a log from others, each row by a fit that has not seen it.

Arrays are [rows, columns], standardised and in time order. Neighbouring rows are alike, so whole
blocks of time are held out. The network is written in NumPy, because inspecting needs no torch.
"""

import math
from itertools import pairwise

import numpy as np

from rbtool.data.steps import Array

BLOCKS = 20
_FOLDS = 5
_RIDGE = 1e-4
_HIDDEN_UNITS = 48
_UPDATES = 800
_WARMUP_UPDATES = 30
_BATCH_SIZE = 128
_LEARNING_RATE = 0.02


def time_blocks(rows: int) -> Array:
    """Return the number of each row's block."""
    return np.arange(rows) * BLOCKS // rows


def predict_linearly(inputs: Array, targets: Array) -> Array:
    """Predict the targets by ridge regression, each fold of blocks from the other folds."""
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
    """Predict the targets by a small network and a linear fit, weighted by how well each does.

    One network learns from the even blocks and predicts the odd ones, and a second does the
    reverse. Their outputs then join the inputs of a linear fit.
    """
    is_even = time_blocks(len(inputs)) % 2 == 0
    halves = [np.flatnonzero(is_even), np.flatnonzero(~is_even)]
    layers = _train(inputs, targets, halves)
    outputs = np.empty(targets.shape)
    for network, unseen in enumerate(reversed(halves)):
        outputs[unseen] = _forward([layer[network] for layer in layers], inputs[unseen])[-1]
    return predict_linearly(np.column_stack([inputs, outputs]), targets)


def _train(inputs: Array, targets: Array, row_sets: list[Array]) -> list[Array]:
    """Fit one network to each set of rows with Adam, and return weights and biases in turn.

    At this size, a NumPy call costs more than its arithmetic. So the networks are stacked along a
    first axis, and all their layers are views of one vector, which Adam updates as a whole.
    """
    inputs, targets = (np.ascontiguousarray(one, np.float32) for one in (inputs, targets))
    networks, batches = [], []
    for rows in row_sets:
        random = np.random.default_rng(0)
        networks.append(_new_layers(inputs.shape[1], targets.shape[1], random))
        batches.append(random.choice(rows, (_UPDATES, _BATCH_SIZE)))
    initial = [np.stack(layer) for layer in zip(*networks, strict=True)]
    parameters = np.concatenate([layer.ravel() for layer in initial])
    gradient, mean, mean_square = np.zeros((3, len(parameters)), np.float32)
    layers, layer_gradients = _views(parameters, initial), _views(gradient, initial)

    for done, rows in enumerate(np.stack(batches, axis=1)):
        _backward(layers, inputs.take(rows, axis=0), targets.take(rows, axis=0), layer_gradients)
        rate = _LEARNING_RATE * min((done + 1) / _WARMUP_UPDATES, 1 - done / _UPDATES)
        mean += 0.1 * (gradient - mean)
        mean_square += 0.01 * (np.square(gradient) - mean_square)
        parameters -= rate * mean / (np.sqrt(mean_square) + 1e-6)
    return layers


def _new_layers(inputs: int, outputs: int, random: np.random.Generator) -> list[Array]:
    layers = []
    for before, after in pairwise([inputs, _HIDDEN_UNITS, _HIDDEN_UNITS, outputs]):
        weight = random.standard_normal((before, after), np.float32) / math.sqrt(max(1, before))
        layers += [weight, 0.3 * random.standard_normal((1, after), np.float32)]
    layers[-2] *= 0.1  # Small last weights keep the first predictions near the mean.
    return layers


def _views(vector: Array, like: list[Array]) -> list[Array]:
    parts = np.split(vector, np.cumsum([one.size for one in like[:-1]]))
    return [part.reshape(one.shape) for part, one in zip(parts, like, strict=True)]


def _forward(layers: list[Array], inputs: Array) -> list[Array]:
    """Return what each layer was given, and then the outputs."""
    values = [inputs]
    for weight, bias in zip(layers[::2], layers[1::2], strict=True):
        sums = values[-1] @ weight
        sums += bias
        values.append(sums if bias is layers[-1] else np.tanh(sums, out=sums))
    return values


def _backward(layers: list[Array], inputs: Array, targets: Array, gradients: list[Array]) -> None:
    """Write the gradient of the squared error at each weight and bias into `gradients`."""
    *given, outputs = _forward(layers, inputs)
    error = outputs - targets
    for depth in reversed(range(len(given))):
        np.matmul(given[depth].mT, error, out=gradients[2 * depth])
        error.sum(axis=1, keepdims=True, out=gradients[2 * depth + 1])
        if depth:
            error = error @ layers[2 * depth].mT
            error *= 1 - np.square(given[depth])
