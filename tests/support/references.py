"""Activations in float64, from their definitions."""

import math

import numpy as np


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def activation_reference(name, x):
    x = np.asarray(x, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        return {
            None: lambda: x,
            "relu": lambda: np.maximum(x, 0),
            "gelu": lambda: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
            "gelu_tanh": lambda: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
            "silu": lambda: x * _sigmoid(x),
            "sigmoid": lambda: _sigmoid(x),
            "tanh": lambda: np.tanh(x),
        }[name]()
