"""Slow, literal versions of the mathematics. They share no code with the package."""

import mpmath
import numba
import numpy as np


def run_literal_sgd(
    eigenvalues,
    signal,
    eta,
    batch,
    sigma,
    updates,
    trials,
    *,
    momentum=0.0,
    factors=None,
    draw=None,
    rule=None,
    mix=None,
    decay=0.0,
):
    """Mini-batch SGD on real samples, with a dense rotated H. Returns the final observables."""
    rng, d = np.random.default_rng(1), len(eigenvalues)
    rotation = np.linalg.qr(rng.standard_normal((d, d)))[0]
    half = rotation * np.sqrt(eigenvalues)
    covariance = half @ half.T
    if signal is None:
        target = rng.standard_normal((trials, d))
        target /= np.linalg.norm(target, axis=1, keepdims=True)
    else:
        target = np.tile(rotation @ signal, (trials, 1))
    w, velocity, mean = np.zeros((3, trials, d))
    for k in range(updates):
        shape = (trials, batch, d)
        x = (draw(rng, shape) if draw else rng.standard_normal(shape)) @ half.T
        y = np.einsum("tbd,td->tb", x, target) + sigma * rng.standard_normal((trials, batch))
        gradient = np.einsum("tb,tbd->td", np.einsum("tbd,td->tb", x, w) - y, x) / batch
        gradient += decay * w
        beta, a, b = rule(k) if rule else (momentum, 0, 1)
        velocity = beta * velocity + gradient
        w -= eta * (1 if factors is None else factors[k]) * (a * gradient + b * velocity)
        mean += (mix(k) if mix else 1) * (w - mean)
    u = mean - target
    return {
        "risk": np.sum(u @ covariance * u, axis=1) / 2,
        "distance": np.sum(u * u, axis=1),
        "gradient_norm": np.sum((u @ covariance) ** 2, axis=1),
    }


def compute_mode_moments(eigenvalues, weights, eta, batch, sigma, kappa, steps):
    """E v² of each mode at each of `steps`, by the recursion in extended precision."""
    h = np.longdouble(eta) * eigenvalues.astype(np.longdouble)
    rho, results = (eigenvalues * weights).astype(np.longdouble), {}
    keep, feed = (1 - h) ** 2 + kappa * h * h / batch, h * h / batch
    for k in range(max(steps) + 1):
        if k in steps:
            results[k] = rho
        rho = keep * rho + feed * (rho.sum() + sigma**2)
    return np.array([results[k] for k in steps], dtype=float)


def compute_precise_risk(values, counts, eta, batch, sigma, steps, kappa=None):
    """The mean risk under a flat signal, to 60 digits; with no κ, that of the Volterra equation."""
    with mpmath.workdps(60):
        size, eta = len(values), mpmath.mpf(eta)
        change, start = mpmath.zeros(size + 1), mpmath.ones(size + 1, 1)
        for i, (value, count) in enumerate(zip(values, counts, strict=True)):
            h = eta * value
            for j in range(size + 1):
                change[i, j] = count * h * h / batch * (mpmath.mpf(sigma) ** 2 if j == size else 1)
            change[i, i] -= (
                2 * h if kappa is None else 2 * h - h * h * (1 + mpmath.mpf(kappa) / batch)
            )
            start[i] = mpmath.mpf(value) * count / sum(counts)
        step = mpmath.expm(change) if kappa is None else mpmath.eye(size + 1) + change
        return np.array([float(sum((step ** int(k) * start)[:size]) / 2) for k in steps])


@numba.njit
def compute_family_mean(values, squares, batch, kappa, sigma, decay, eta, beta, a, b, m):
    """The mean risk at every update, by S ← A S Aᵀ + noise for s = (v, p, v̄, t) of each mode."""
    start = np.array([-1.0, 0, -1, 1])
    moments, moved = np.empty((values.size, 4, 4)), np.empty((4, 4))
    for i in range(values.size):
        moments[i] = squares[i] * np.outer(start, start)
    risks, update, kick = np.empty(eta.size + 1), np.eye(4), np.zeros(4)
    for k in range(eta.size + 1):
        risks[k], variance = moments[:, 2, 2].sum() / 2, moments[:, 0, 0].sum() + sigma**2
        for i in range(values.size if k < eta.size else 0):
            step, pull, s = eta[k] * (a[k] + b[k]), values[i] + decay, moments[i]
            update[0] = 1 - step * pull, -eta[k] * b[k] * beta[k], 0.0, -step * decay
            update[1] = pull, beta[k], 0.0, decay
            for j in range(4):
                update[2, j] = m[k] * update[0, j] + (1 - m[k]) * (j == 2)
            kick[:3] = -step, 1.0, -m[k] * step
            noise = values[i] ** 2 * (kappa * s[0, 0] + variance) / batch
            for row, column in np.ndindex(4, 4):
                moved[row, column] = 0.0
                for j in range(4):
                    moved[row, column] += update[row, j] * s[j, column]
            for row, column in np.ndindex(4, 4):
                s[row, column] = noise * kick[row] * kick[column]
                for j in range(4):
                    s[row, column] += moved[row, j] * update[column, j]
    return risks


def compute_equivalent_volterra(alpha, beta, d, size, eta, batch, updates):
    """The Volterra curve of the deterministic equivalent at σ = 0, with no eigenvalues.

    Its Laplace transform follows from the root κ of κ(1 − Σλ/(λ + κ)/d) = r, and is inverted on
    Talbot's contour. Beyond the first terms, a sum over the spectrum is an integral.
    """
    head = min(size, 3000)
    nodes, weights = np.polynomial.legendre.leggauss(8)
    edges = np.linspace(np.log(head + 0.5), np.log(size + 0.5), 201)
    tail = np.exp(edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2)
    counts = np.append(np.ones(head), tail * np.diff(edges)[:, None] * weights / 2)
    ranks = np.append(np.arange(1.0, head + 1), tail)
    values, squares = ranks**-alpha, counts * ranks ** (-alpha - 2 * beta)

    def find_root(r, kappa):
        for _ in range(200):
            shares = values / (values + kappa)
            step = (kappa * (1 - counts @ shares / d) - r) / (1 - counts @ shares**2 / d)
            kappa -= step
            if abs(step) < 1e-13 * abs(kappa):
                break
        return kappa

    terms, results = 20, []
    angles = np.arange(1, terms) * np.pi / terms
    cot = 1 / np.tan(angles)
    contour = np.append(1, angles * (cot + 1j))
    slopes = np.append(0.5, 1 + 1j * (angles + (angles * cot - 1) * cot))
    for k in updates:
        radius = 2 * terms / (5 * k)
        kappa, total = radius / (2 * eta) + counts @ values / d + 0j, 0
        for s, slope in zip(radius * contour, slopes, strict=True):
            r = s / (2 * eta)
            kappa = find_root(r, kappa)
            forcing = kappa * (squares @ (1 / (values + kappa))) / (4 * eta * r)
            shares = values / (values + kappa)
            # Σλ − rΣλ/(λ + κ), in a form that does not cancel at large r.
            kernel = counts @ (values * shares) + kappa * (counts @ shares) ** 2 / d
            total += (np.exp(s * k) * slope * forcing / (1 - eta * kernel / (2 * batch))).real
        results.append(total * radius / terms)
    return np.array(results)
