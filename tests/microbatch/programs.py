"""Seeded random programs: each step applies one family of operations to earlier arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def fitted(y, x):
    """Returns an array made from `y` that broadcasts against `x`."""
    if y.ndim != x.ndim:
        return y.mean()
    return y.mean([axis for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]], keepdims=True)


def weights(rng, *shape):
    return rng.normal(size=shape) / np.sqrt(shape[0])


def indices(x, bound):
    return lax.stop_gradient(jnp.abs(x) * 7.3 + 0.123).astype(int) % bound


def mix(rng, x, y, axis):
    combine = rng.choice(
        [jnp.add, jnp.multiply, jnp.maximum, lambda a, b: jnp.where(a > 0.1, a, b)]
    )
    return combine(jnp.tanh(x), fitted(y, x))


def reduce(rng, x, y, axis):
    how = rng.choice([jnp.mean, jnp.max, jnp.min, jnp.var, jax.nn.logsumexp])
    return how(x, axis) if x.ndim > 1 else x


def normalize(rng, x, y, axis):
    return rng.choice([jax.nn.softmax, jax.nn.standardize])(x, axis)


def project(rng, x, y, axis):
    return jnp.sin(jnp.tensordot(x, weights(rng, x.shape[axis], rng.integers(2, 7)), (axis, 0)))


def pair(rng, x, y, axis):
    rows = jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
    return jnp.tanh(rows @ jnp.cos(rows).T / rows.shape[1])


def transpose(rng, x, y, axis):
    return x.transpose(rng.permutation(x.ndim))


def reshape(rng, x, y, axis):
    part = rng.choice([n for n in range(1, x.shape[axis] + 1) if x.shape[axis] % n == 0])
    if x.ndim < 4 and rng.random() < 0.5:
        return x.reshape(*x.shape[:axis], part, -1, *x.shape[axis + 1 :])
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


def window(rng, x, y, axis):
    start = rng.integers(min(3, x.shape[axis]))
    return lax.slice_in_dim(x, start, x.shape[axis], rng.choice([1, 1, 2]), axis)


def join(rng, x, y, axis):
    other = jnp.broadcast_to(fitted(y, x), x.shape)
    return jnp.concatenate([x, other if rng.random() < 0.5 else window(rng, other, y, axis)], axis)


def shift(rng, x, y, axis):
    sides = [tuple(rng.integers(3, size=2)) if i == axis else (0, 0) for i in range(x.ndim)]
    return [jnp.pad(x, sides), jnp.roll(x, 1, axis), jnp.flip(x, axis)][rng.integers(3)]


def along(rng, x, y, axis):
    spread = x + 1e-3 * rng.normal(size=x.shape)  # Ties would make the gradient ambiguous.
    return rng.choice([jnp.sort, jnp.cumsum, lambda x, a: jnp.fft.fft(x, axis=a).real])(
        spread, axis
    )


def look_up(rng, x, y, axis):
    if rng.random() < 0.5:
        return jnp.take_along_axis(x, indices(x, x.shape[axis]), axis)
    return jnp.take(x, indices(y.ravel()[:9], x.shape[axis]), axis)


def segments(rng, x, y, axis):
    rows = jnp.moveaxis(x, axis, 0)
    return jax.ops.segment_sum(rows, indices(rows.reshape(len(rows), -1)[:, 0], 5), 5)


def noise(rng, x, y, axis):
    key = jax.random.key(rng.integers(99))
    if rng.random() < 0.5:
        return x * jax.random.bernoulli(key, 0.8, x.shape) + jax.random.normal(key, x.shape)
    keys = jax.random.split(key, x.shape[axis])
    return jax.vmap(lambda k, x: x * jax.random.uniform(k, x.shape), (0, axis))(keys, x)


def nested(rng, x, y, axis):
    """Applies another family inside a scan, a branch or a checkpoint."""
    family, seed = rng.choice([mix, normalize, along, look_up]), rng.integers(99)

    def body(x):
        new = family(np.random.default_rng(seed), x, y, axis)
        return jnp.tanh(x + fitted(new, x))

    def recur(carry, row):
        return jnp.tanh(carry + row), carry * row

    match rng.integers(4):
        case 0:
            return lax.scan(lambda x, _: (body(x), None), x, length=2)[0]
        case 1:
            return lax.cond(y.mean() > 0.01, body, jnp.sin, x)
        case 2:
            return jax.checkpoint(body)(x)
    rows = jnp.moveaxis(x, axis, 0)
    return lax.scan(recur, jnp.ones(rows.shape[1:]), rows)[1]


def somewhere(rng, fn, x, y):
    """Calls `fn(x)` plainly, in a scan or in a branch. Its result adds to `x`, with no gradient."""
    fixed = lax.stop_gradient(x)
    match rng.integers(3):
        case 0:
            found = fn(fixed)
        case 1:
            found = lax.scan(lambda x, _: (x, fn(x)), fixed, length=2)[1][1]
        case 2:
            found = lax.cond(y.mean() > 0.01, fn, lambda x: fn(-x), fixed)
    return x + fitted(jnp.arctan(jnp.nan_to_num(found.astype(x.dtype), nan=0.5)), x)


def narrow(rng, x, y, axis):
    """Totals that a narrow dtype holds exactly, though it may not hold their shares."""
    floats = [jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2]
    dtype, kind = floats[rng.integers(4)], rng.integers(5)

    def total(x):
        counts = jnp.moveaxis(indices(x, 4), axis, 0)
        large = 128.0 * counts
        cancelling = jnp.concatenate([large, -large])
        match kind:
            case 0:
                found = (-1 - counts).astype(dtype).max(0)
            case 1:
                h = cancelling.astype(dtype)
                found = jnp.einsum("i...,i...->...", abs(h), h)
            case 2:
                found = (cancelling.sum(0) + 1).astype(dtype)
            case 3:
                found = (counts * 80).astype(np.uint8).sum(0, dtype=np.uint8).astype(int) / 99
            case 4:
                own = indices(x, min(x.shape[axis], 255)).astype(np.uint8)
                return jnp.take_along_axis(x, own, axis)
        return jnp.expand_dims(found, axis)

    return somewhere(rng, total, x, y)


def infinite(rng, x, y, axis):
    """Totals of integers, whose shares have both signs, meet infinities and zeros."""
    kind, zero = rng.integers(5), 0.0 * indices(y.ravel()[0], 2)

    def total(x):
        signed = indices(x, 7) - 3.0
        sums = signed.sum(axis, keepdims=True)
        match kind:
            case 0:
                return sums / zero
            case 1:
                return sums * np.inf
            case 2:
                return sums.at[0].apply(jnp.square)
            case 3:
                return jnp.where(signed > 1, x, -np.inf).max(axis, keepdims=True)
        return (1 / signed).sum(axis, keepdims=True)

    return somewhere(rng, total, x, y)


def halved(value):
    """Never ends on an infinity."""
    return lax.while_loop(lambda value: value > 1, lambda value: value / 2, value)


def sliced_loop(rng, x, y, axis):
    """A loop for each row, which would never end on a row that is sliced away or written over."""
    kind, each = rng.integers(4), rng.choice([jax.vmap, lambda f: lambda xs: lax.map(f, xs)])

    def loop(x):
        rows = jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
        sizes, places = 2.1 + jnp.sin(rows).mean(1), jnp.arange(len(rows))
        match kind:
            case 0:
                starts = 9 / jnp.pad(sizes, (1, 2))[1:-2]
            case 1:
                starts = 9 / jnp.diff(jnp.arange(len(rows) + 1.0)) * sizes
            case 2:
                starts = (sizes * np.inf).at[places[::-1]].set(np.arange(len(rows)) + 2.3)
            case 3:
                starts = jnp.split(9 / jnp.concatenate([sizes, 0 * sizes[:1]]), [len(rows)])[0]
        return lax.broadcast_in_dim(each(halved)(starts), x.shape, (axis,))

    return somewhere(rng, loop, x, y)


def shifted_whole(rng, x, y, axis):
    """Meets an array that is not cut, after a shift."""
    whole, by = jnp.asarray(rng.normal(size=x.shape)), int(rng.integers(1, 4))
    by = min(by, x.shape[axis])
    first, rest = jnp.split(whole, [by], axis)
    match rng.integers(4):
        case 0:
            shifted = jnp.roll(whole, rng.choice([by, -by]), axis)
        case 1:
            shifted = jnp.concatenate([rest, jnp.zeros_like(first)], axis)
        case 2:
            shifted = jnp.concatenate(
                [whole.mean(axis, keepdims=True).repeat(by, axis), rest], axis
            )
        case 3:
            shifted = jnp.roll(whole * jnp.cos(x), by, axis)
    return jnp.sin(x + shifted)


FAMILIES = [
    *(mix, mix, reduce, normalize, project, project, pair, transpose, reshape, window, join),
    *(shift, along, look_up, segments, noise, nested, nested),
]
WITH_EDGE_CASES = [*FAMILIES, *(narrow, infinite, sliced_loop, shifted_whole) * 4]


def program(seed, steps=7, families=FAMILIES, differentiated=True):
    """Returns `fn(w, x)`, with a value, an array and both gradients, and its arguments."""
    rng = np.random.default_rng(seed)
    shape = (rng.choice([7, 12, 16]), *rng.integers(2, 7, rng.integers(1, 3)))

    def loss(w, x):
        rng, arrays = np.random.default_rng([seed, 1]), [x, jnp.tanh(x @ w)]
        for _ in range(steps):
            x, y = arrays[-1], arrays[rng.integers(len(arrays))]
            axis = int(rng.integers(x.ndim)) * int(rng.random() < 0.7)
            new = rng.choice(families)(rng, x, y, axis)
            arrays.append(new if 1 < new.size < 5000 else x)
        return jnp.mean(jnp.sin(arrays[-1])) * jnp.mean(arrays[-3] ** 2), arrays[-2]

    args = weights(rng, shape[-1], 4), rng.normal(size=shape)
    return jax.value_and_grad(loss, (0, 1), has_aux=True) if differentiated else loss, args
