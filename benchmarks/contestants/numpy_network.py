"""swish-net's gradient and Hessian product by hand (Pearlmutter 1994), in NumPy.

Samples run along the last axis. Layer k has z = W·h + b and h_k = swish(z), plus h in the middle.
The prefix d marks a derivative along v, and g one of the cost with respect to what follows.
"""

from functools import cached_property

import numpy as np
from scipy.special import expit

from ..workloads.network import layers


class SwishNet:
    def __init__(self, theta: np.ndarray, x: np.ndarray, y: np.ndarray, width: int) -> None:
        self.width, self.x = width, x
        (W1, b1), (W2, b2), (W3, b3), (W4, b4) = layers(theta, width)
        self.weights = W2, W3, W4
        z1 = W1 * x.T + b1[:, None]
        s1 = expit(z1)
        h1 = z1 * s1
        z2 = W2 @ h1 + b2[:, None]
        s2 = expit(z2)
        h2 = h1 + z2 * s2
        z3 = W3 @ h2 + b3[:, None]
        s3 = expit(z3)
        h3 = h2 + z3 * s3
        self.z, self.sigmoid, self.h = (z1, z2, z3), (s1, s2, s3), (h1, h2, h3)
        self.residual = W4 @ h3 + b4 - y.T
        self.cost = 0.5 * np.vdot(self.residual, self.residual)
        self.ones = np.ones(len(x))  # A product with it sums rows faster than `sum` does.

    @cached_property
    def backward(self) -> tuple[tuple[np.ndarray, ...], ...]:
        """For each hidden layer: p = swish′(z), gz, and q = gh·swish″(z)."""
        W2, W3, W4 = self.weights
        z, s = np.array(self.z), np.array(self.sigmoid)
        bell = s * (1 - s)
        p1, p2, p3 = s + z * bell
        q1, q2, q3 = bell * (2 + z * (1 - 2 * s))
        gh3 = W4.T * self.residual
        gz3 = gh3 * p3
        gh2 = gh3 + W3.T @ gz3
        gz2 = gh2 * p2
        gh1 = gh2 + W2.T @ gz2
        return (p1, p2, p3), (gh1 * p1, gz2, gz3), (gh1 * q1, gh2 * q2, gh3 * q3)

    def gradient(self) -> np.ndarray:
        (h1, h2, h3), (gz1, gz2, gz3), r = self.h, self.backward[1], self.residual
        return self._flatten((gz1 @ self.x, gz2 @ h1.T, gz3 @ h2.T, r @ h3.T), (gz1, gz2, gz3, r))

    def hessian(self, v: np.ndarray) -> np.ndarray:
        (V1, c1), (V2, c2), (V3, c3), (V4, c4) = layers(v, self.width)
        (W2, W3, W4), (h1, h2, h3), r = self.weights, self.h, self.residual
        (p1, p2, p3), (_, gz2, gz3), (q1, q2, q3) = self.backward

        dz1 = V1.dot(self.x.T) + c1[:, None]
        dh1 = p1 * dz1
        dz2 = V2.dot(h1) + W2.dot(dh1) + c2[:, None]
        dh2 = dh1 + p2 * dz2
        dz3 = V3.dot(h2) + W3.dot(dh2) + c3[:, None]
        dh3 = dh2 + p3 * dz3
        dr = V4.dot(h3) + W4.dot(dh3) + c4

        dgh3 = V4.T.dot(r) + W4.T.dot(dr)
        dgz3 = dgh3 * p3 + q3 * dz3
        dgh2 = dgh3 + V3.T.dot(gz3) + W3.T.dot(dgz3)
        dgz2 = dgh2 * p2 + q2 * dz2
        dgh1 = dgh2 + V2.T.dot(gz2) + W2.T.dot(dgz2)
        dgz1 = dgh1 * p1 + q1 * dz1

        weights = (
            dgz1.dot(self.x),
            dgz2.dot(h1.T) + gz2.dot(dh1.T),
            dgz3.dot(h2.T) + gz3.dot(dh2.T),
            dr.dot(h3.T) + r.dot(dh3.T),
        )
        return self._flatten(weights, (dgz1, dgz2, dgz3, dr))

    def _flatten(self, weights: tuple[np.ndarray, ...], gz: tuple[np.ndarray, ...]) -> np.ndarray:
        """Lay the layers out as the parameters are. A bias's part is gz summed over samples."""
        pairs = zip(weights, gz, strict=True)
        return np.concatenate([part for W, g in pairs for part in (W.ravel(), g.dot(self.ones))])
