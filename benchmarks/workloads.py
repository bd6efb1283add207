"""The tensors that the benchmarks save and load."""

import numpy as np

Tensors = dict[str, np.ndarray]


def noise(*shape: int, dtype: object = np.float32) -> np.ndarray:
    """Values that do not compress, made faster than drawing each one."""
    pool = np.random.default_rng(shape).standard_normal(1_000_003, np.float32).astype(dtype)
    return np.resize(pool, shape).copy()


def large() -> Tensors:
    """A transformer: 129 float32 tensors, 1 GB."""
    tensors = {"embedding": noise(50257, 1024)}
    layers = {"qkv": (1024, 3072), "out": (1024, 1024), "up": (1024, 4096), "down": (4096, 1024)}
    for block in range(16):
        for layer, shape in layers.items():
            tensors[f"block_{block}/{layer}/kernel"] = noise(*shape)
            tensors[f"block_{block}/{layer}/bias"] = noise(shape[1])
    return tensors


def many(count: int = 50_000) -> Tensors:
    """Tensors of 1 KB."""
    rows = noise(count, 16, 16)
    return {f"tower_{i // 100}/unit_{i % 100}/kernel": rows[i].copy() for i in range(count)}
