"""What a researcher would write: SGD in the eigenbasis, with no tricks beyond that."""

import numba
import numpy as np

SIGMA = 0.1


def build_ramp(d):
    return np.arange(1, d + 1) / d


def run_numpy_sgd(values, eta, updates, trials, batch=1):
    """Vectorised over trials."""
    rng, d = np.random.default_rng(0), len(values)
    v, risks = np.tile(-np.sqrt(values / d), (trials, 1)), []
    for _ in range(updates):
        z = rng.standard_normal((trials, batch, d))
        errors = np.einsum("tbd,td->tb", z, v) - SIGMA * rng.standard_normal((trials, batch))
        v -= eta / batch * values * np.einsum("tb,tbd->td", errors, z)
        risks.append(np.einsum("td,td->t", v, v) / 2)
    return risks


@numba.njit(fastmath=True)
def _run_numba_sgd(values, eta, updates, rng):
    d = len(values)
    v, z, risks = -np.sqrt(values / d), np.empty(d), np.empty(updates)
    for k in range(updates):
        error = -SIGMA * rng.standard_normal()
        for i in range(d):
            z[i] = rng.standard_normal()
        for i in range(d):
            error += z[i] * v[i]
        norm = 0.0
        for i in range(d):
            v[i] -= eta * error * values[i] * z[i]
            norm += v[i] * v[i]
        risks[k] = norm / 2
    return risks


def run_numba_sgd(values, eta, updates):
    """One trial, on the fastest of NumPy's generators."""
    return _run_numba_sgd(values, eta, updates, np.random.Generator(np.random.SFC64(0)))


def prepare_jax_sgd(values, etas, updates, trials):
    """A compiled call: float32 `scan` under `vmap`, with the step sizes sharing their draws."""
    import jax
    import jax.numpy as jnp

    values, etas, d = jnp.asarray(values), jnp.asarray(etas)[:, None], len(values)

    def update(v, key):
        draws = jax.random.normal(key, (d + 1,))
        errors = v @ draws[:d] - SIGMA * draws[d]
        v = v - etas * errors[:, None] * (values * draws[:d])
        return v, jnp.sum(v * v, axis=1) / 2

    def trial(key):
        start = jnp.tile(-jnp.sqrt(values / d), (len(etas), 1))
        return jax.lax.scan(update, start, jax.random.split(key, updates))[1]

    compiled, keys = jax.jit(jax.vmap(trial)), jax.random.split(jax.random.key(0), trials)
    return lambda: compiled(keys).block_until_ready()


def solve_volterra_by_trapezoids(values, gamma, stop, points=601):
    t, step = np.linspace(0, stop, points, retstep=True)
    decays = np.exp(-2 * gamma * np.outer(t, values))
    loss = SIGMA**2 / 2 + decays @ values / (2 * len(values))
    kernel = gamma**2 * decays @ values**2 / len(values)
    for n in range(1, points):
        memory = kernel[n] * loss[0] / 2 + kernel[n - 1 : 0 : -1] @ loss[1:n]
        loss[n] = (loss[n] + step * memory) / (1 - step * kernel[0] / 2)
    return loss - SIGMA**2 / 2


def iter_classic_panels():
    """(d, B, updates, trials, repeats) of each curve in the four classic figures."""
    for d, trials, repeats in (400, 30, 3), (512, 40, 6), (512, 40, 3):
        yield d, 1, 8 * d, trials, repeats
    for ds, trials, repeats in (
        ((50, 200, 800), 200, 1),
        ((64, 256, 1024), 40, 2),
        ((50, 200, 800, 3200), 30, 1),
    ):
        yield from ((d, 1, 8 * d, trials, repeats) for d in ds)
    for batch in 2 ** np.arange(2, 14):
        yield 1024, batch, int(30 * 1024 * 8 / min(4 * batch, 2048)), 8, 1


def prepare_jax_dana_mean(ranks, alpha, beta, eta, updates, step=0.01):
    """A compiled call: DANA's moment equations by implicit Euler in log k, in float64.

    Each 3 × 3 system is solved by Cramer's rule, which is far faster than a batched solve.
    """
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    values = jnp.asarray(ranks**-alpha)
    times = jnp.expm1(jnp.arange(0, np.log1p(updates) + step, step)).clip(0, updates)

    def advance(moments, interval):
        k, dk = interval
        keep, b = k / (8 + k), 0.2 * (1 + k) ** (-1 / alpha)
        c, e = eta * (1 + b), eta * b * keep
        h, lam = c * values, values
        rates = [
            [h * (2 * h - 2), -2 * e * (1 - h), e * e + 0 * h],
            [lam * (1 - 2 * h), keep * (1 - h) - e * lam - 1, -e * keep + 0 * h],
            [2 * lam * lam, 2 * keep * lam, keep * keep - 1 + 0 * h],
        ]
        rows = [
            jnp.stack([(i == j) - dk * r for j, r in enumerate(row)]) for i, row in enumerate(rates)
        ]
        columns = [jnp.cross(rows[i - 2], rows[i - 1], axis=0) for i in range(3)]
        scale = 1 / (rows[0] * columns[0]).sum(axis=0)
        free = scale * sum(column * moment for column, moment in zip(columns, moments, strict=True))
        forced = scale * dk * lam**2 * (c * c * columns[0] - c * columns[1] + columns[2])
        moments = free + forced * (SIGMA**2 + free[0].sum()) / (1 - forced[0].sum())
        return moments, moments[0].sum() / 2

    start = jnp.stack([values * ranks ** (-2 * beta), 0 * values, 0 * values])
    compiled = jax.jit(lambda: jax.lax.scan(advance, start, (times[1:], jnp.diff(times)))[1])
    return lambda: compiled().block_until_ready()


def prepare_jax_random_features(values, signal, d, eta, updates):
    """A compiled call: float32 SGD that draws x and multiplies it by W."""
    import jax
    import jax.numpy as jnp

    scales, signal = jnp.sqrt(jnp.asarray(values, jnp.float32)), jnp.asarray(signal, jnp.float32)
    matrix = jax.random.normal(jax.random.key(1), (len(values), d), jnp.float32) / d**0.5

    @jax.jit
    def run(matrix, keys):
        def update(w, key):
            x = scales * jax.random.normal(key, scales.shape, jnp.float32)
            features = x @ matrix
            return w - eta * (features @ w - x @ signal) * features, None

        return jax.lax.scan(update, jnp.zeros(d, jnp.float32), keys)[0]

    keys = jax.random.split(jax.random.key(0), updates)
    return lambda: run(matrix, keys).block_until_ready()


@numba.njit(fastmath=True)
def run_numba_passes(x, y, eta, updates, rng):
    """One trial on a fixed training set. It records nothing."""
    w = np.zeros(x.shape[1])
    for row in rng.integers(0, len(x), updates):
        error = -y[row]
        for i in range(w.size):
            error += x[row, i] * w[i]
        for i in range(w.size):
            w[i] -= eta * error * x[row, i]
    return w


@numba.njit(fastmath=True, error_model="numpy")
def run_numba_rule(values, eta, updates, rng, adam):
    """One trial of heavy ball, or of Adam, that records its risk."""
    d, roots = len(values), np.sqrt(values)
    u, x, m, v = np.full(d, -(d**-0.5)), np.empty(d), np.zeros(d), np.zeros(d)
    risks = np.empty(updates)
    for k in range(updates):
        error = -SIGMA * rng.standard_normal()
        for i in range(d):
            x[i] = roots[i] * rng.standard_normal()
        for i in range(d):
            error += x[i] * u[i]
        risk = 0.0
        if adam:
            step, scale = eta / (1 - 0.9 ** (k + 1.0)), 1 / (1 - 0.999 ** (k + 1.0))
            for i in range(d):
                g = error * x[i]
                m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g * g
                u[i] -= step * m[i] / (np.sqrt(scale * v[i]) + 1e-8)
                risk += values[i] * u[i] * u[i]
        else:
            for i in range(d):
                m[i] = 0.3 * m[i] + error * x[i]
                u[i] -= eta * m[i]
                risk += values[i] * u[i] * u[i]
        risks[k] = risk / 2
    return risks


def prepare_jax_trials(update, start, updates, trials):
    """A compiled call of `scan` under `vmap`, in float32."""
    import jax

    def trial(key):
        return jax.lax.scan(update, start, jax.random.split(key, updates))[0]

    compiled, keys = jax.jit(jax.vmap(trial)), jax.random.split(jax.random.key(0), trials)
    return lambda: jax.block_until_ready(compiled(keys))


def prepare_optax_adam(values, eta, batch, updates, trials):
    import jax
    import jax.numpy as jnp
    import optax

    roots, d, adam = jnp.sqrt(jnp.asarray(values)), len(values), optax.adam(eta)

    def update(carry, key):
        w, state = carry
        draws = jax.random.normal(key, (batch, d + 1))
        x = roots * draws[:, :d]
        step, state = adam.update((x @ (w - d**-0.5) - SIGMA * draws[:, d]) @ x / batch, state)
        return (w + step, state), None

    return prepare_jax_trials(update, (jnp.zeros(d), adam.init(jnp.zeros(d))), updates, trials)


def prepare_jax_sign_descent(values, signal, d, eta, batch, updates, trials):
    import jax
    import jax.numpy as jnp

    roots, signal = jnp.sqrt(jnp.asarray(values, jnp.float32)), jnp.asarray(signal, jnp.float32)
    matrix = jax.random.normal(jax.random.key(1), (len(values), d), jnp.float32) / d**0.5

    def update(w, key):
        x = roots * jax.random.normal(key, (batch, len(values)), jnp.float32)
        features = x @ matrix
        return w - eta * jnp.sign((features @ w - x @ signal) @ features), None

    return prepare_jax_trials(update, jnp.zeros(d, jnp.float32), updates, trials)


@numba.njit(fastmath=True)
def run_numba_logistic(values, eta, updates, rng):
    roots, d = np.sqrt(values), values.size
    w, x = np.zeros(d), np.empty(d)
    for _ in range(updates):
        r = r_star = 0.0
        for i in range(d):
            x[i] = roots[i] * rng.standard_normal()
            r += w[i] * x[i]
            r_star += x[i] / np.sqrt(d)
        slope = 1 / (1 + np.exp(-r)) - (rng.random() < 1 / (1 + np.exp(-r_star)))
        for i in range(d):
            w[i] -= eta * slope * x[i]
    return w


def prepare_jax_logistic(values, eta, batch, updates, trials):
    import jax
    import jax.numpy as jnp

    roots, d = jnp.sqrt(values), values.size

    def update(w, key):
        for_x, for_y = jax.random.split(key)
        x = roots * jax.random.normal(for_x, (batch, d))
        y = jax.random.bernoulli(for_y, jax.nn.sigmoid(x.sum(axis=1) / d**0.5))
        return w - eta * (jax.nn.sigmoid(x @ w) - y) @ x / batch, None

    def trial(key):
        return jax.lax.scan(update, jnp.zeros(d), jax.random.split(key, updates))[0]

    run, keys = jax.jit(jax.vmap(trial)), jax.random.split(jax.random.key(0), trials)
    return lambda: run(keys).block_until_ready()
