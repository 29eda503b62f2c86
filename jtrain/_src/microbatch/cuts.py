"""The forms that a value takes inside a loop over pieces, and the piece that the loop is at."""

import dataclasses
import enum
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.collectives import varying
from jtrain._src.core.spaces import moved, on_device
from jtrain._src.core.tree import is_float, is_key, wide_dtype
from jtrain._src.microbatch.shards import Layout, Parts


class Cut(NamedTuple):
    """A value of which each piece holds some rows.

    The axis is read as `(outer, stop - start, inner)`, and the pieces share out the middle one.
    So a cut survives `reshape(batch * time, -1)` and `concatenate(views)`. Rows are numbered up to
    `rows`, and the value has those from `start` to `stop`. So a cut survives `x[1:]` too.
    """

    axis: int
    rows: int
    outer: int
    inner: int
    start: int
    stop: int

    @classmethod
    def along(cls, axis: int, rows: int, inner: int = 1) -> "Cut":
        return cls(axis, rows, 1, inner, 0, rows)

    @property
    def windowed(self) -> bool:
        return (self.start, self.stop) != (0, self.rows)

    def is_sliver(self, pieces: int) -> bool:
        """Says whether the window is narrower than a piece, which is then larger than the whole."""
        return (self.stop - self.start) * pieces < self.rows

    def shift(self, by: int) -> "Cut":
        return self._replace(axis=self.axis + by)

    def resize(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        """Returns the shape that holds so many rows."""
        return (*shape[: self.axis], self.outer * rows * self.inner, *shape[self.axis + 1 :])

    @property
    def row_axis(self) -> int:
        return self.axis + (self.outer > 1)

    def unfold(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        """As `resize`, but with the rows in order along `row_axis`.

        It adds no axis of length one, for which XLA might choose another layout and make a copy.
        """
        outer = [self.outer] * (self.outer > 1)
        return (*shape[: self.axis], *outer, rows * self.inner, *shape[self.axis + 1 :])


class Fold(enum.Enum):
    """A value of which each piece holds a share. The shares combine to the whole.

    Shares are held in the dtype of the value's `carrier`, which also has every identity.
    """

    SUM = enum.auto()
    PRODUCT = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SOFTMAX = enum.auto()  # A maximum, stacked on the logarithm of a sum of exponentials about it.

    def combine(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return _COMBINE[self](a, b)

    def identity(self, dtype: Any) -> np.ndarray:
        """Returns the share that changes nothing."""
        if self is Fold.AND:
            return ~np.zeros((), dtype)
        if self is Fold.SUM and jnp.issubdtype(dtype, jnp.floating):
            return np.array(-0.0, dtype)  # Adding 0.0 would change -0.0.
        if self is Fold.SOFTMAX:
            return np.array(-np.inf, dtype)
        if self not in (Fold.MAX, Fold.MIN):
            return np.array(self is Fold.PRODUCT, dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            return np.array(-np.inf if self is Fold.MAX else np.inf, dtype)
        low, high = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        return np.array(low if self is Fold.MAX else high, dtype)

    def carrier(self, dtype: Any) -> Any:
        """Returns the dtype of the running total."""
        return carrier(dtype)


def carrier(dtype: Any) -> Any:
    """Returns the dtype of shares and running totals: for floats, at least float32."""
    return wide_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _rescaled(a: jax.Array, b: jax.Array) -> jax.Array:
    top = jnp.maximum(a[0], b[0])
    logs = (x[1] + (finite_or_zero(x[0]) - finite_or_zero(top)) for x in (a, b))
    return jnp.stack([top, jnp.logaddexp(*logs)])


_COMBINE: dict[Fold, Any] = {
    Fold.SUM: jnp.add,
    Fold.PRODUCT: jnp.multiply,
    Fold.MAX: jnp.maximum,
    Fold.MIN: jnp.minimum,
    Fold.AND: jnp.bitwise_and,
    Fold.OR: jnp.bitwise_or,
    Fold.XOR: jnp.bitwise_xor,
    Fold.SOFTMAX: _rescaled,
}

# None is the whole value.
Form: TypeAlias = Cut | Fold | None


@dataclasses.dataclass(frozen=True)
class Piece:
    """One of `count` pieces of one device's block of rows.

    All pieces have one shape. Where sizes do not divide, neighbours overlap, and the later one
    owns the rows that they share. A piece also holds rows beyond a window's edge, and rows that
    fill a device's block. A row that the piece does not own may hold anything, even values that
    the function never had. So it must count in no total, and keep no loop going.
    """

    count: int
    devices: int = 1
    index: Any = 0
    device: Any = 0
    layout: Layout = dataclasses.field(default_factory=Layout)

    def parts(self, value: Any, form: Form) -> Parts:
        """Returns how a whole value or a total stays sharded while the loop runs."""
        kept = self.layout.weights and value.nbytes and form in (None, Fold.SUM)
        sound = kept and (is_float(value) or (form is None and not is_key(value)))
        return self.layout.parts(value.shape) if sound else ()

    def block(self, cut: Cut) -> int:
        return -(-cut.rows // self.devices)

    def size(self, cut: Cut) -> int:
        return -(-self.block(cut) // self.count)

    def offset(self, cut: Cut, ahead: int = 0) -> Any:
        """Returns the piece's first row within the block."""
        each, rest = divmod(self.block(cut), self.count)
        index = self.index + ahead if ahead else self.index
        return index * each + jnp.maximum(index - (self.count - rest), 0) if rest else index * each

    def shape(self, shape: tuple[int, ...], form: Form) -> tuple[int, ...]:
        return form.resize(shape, self.size(form)) if isinstance(form, Cut) else shape

    def share(self, form: Form) -> float:
        """Returns the fraction of a value that one piece holds."""
        return self.size(form) / (form.stop - form.start) if isinstance(form, Cut) else 1.0

    def take(self, block: jax.Array, cut: Cut) -> jax.Array:
        """Reads the piece from an unfolded block."""
        start, size, axis = self._start(cut), self.size(cut) * cut.inner, cut.row_axis
        rows = lax.dynamic_slice_in_dim(block, start, size, axis, allow_negative_indices=False)
        return lax.collapse(rows, cut.axis, axis + 1)

    def put(self, block: jax.Array, x: jax.Array, cut: Cut) -> jax.Array:
        """Writes the piece into an unfolded block."""
        rows = x.reshape(cut.unfold(x.shape, self.size(cut)))
        return lax.dynamic_update_slice_in_dim(
            block, rows, self._start(cut), cut.row_axis, allow_negative_indices=False
        )

    def spare(self, new: jax.Array, old: jax.Array, cut: Cut) -> jax.Array:
        """Returns `new`, with `old` in the row that the next piece has yet to read."""
        if self.block(cut) % self.count == 0:
            return new
        end = self.device * self.block(cut) + self.offset(cut, 1)
        return select_along(self._grid(cut)[1] < end, cut.axis, new, old)

    def positions(self, cut: Cut) -> jax.Array:
        """Returns, for each element along the piece's cut axis, its index in the whole value."""
        outer, row, inner = self._grid(cut)
        length = cut.stop - cut.start
        return (outer * length + jnp.clip(row - cut.start, 0, length - 1)) * cut.inner + inner

    def owns(self, cut: Cut, row: jax.Array) -> jax.Array:
        """Says which of these rows are the piece's to count."""
        first = self.device * self.block(cut)
        mine = (first + self.offset(cut) <= row) & (row < first + self.offset(cut, 1))
        return mine & (cut.start <= row) & (row < cut.stop)

    def find(self, cut: Cut, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns where indices into the whole value lie in the piece, and which it owns."""
        outer, rest = jnp.divmod(position, (cut.stop - cut.start) * cut.inner)
        row, inner = rest // cut.inner + cut.start, rest % cut.inner
        local = jnp.clip(row - self._first(cut), 0, self.size(cut) - 1)
        return (outer * self.size(cut) + local) * cut.inner + inner, self.owns(cut, row)

    def owns_all(self, cut: Cut) -> bool:
        """Says whether every piece owns all of the rows that it holds."""
        return not cut.windowed and cut.rows % (self.devices * self.count) == 0

    def owned(self, cut: Cut) -> jax.Array:
        """Says, for each element along the piece's cut axis, whether the piece owns it."""
        return self.owns(cut, self._grid(cut)[1])

    def mask(self, x: jax.Array, cut: Cut, fill: Any) -> jax.Array:
        """Replaces the rows that the piece does not own."""
        return x if self.owns_all(cut) else select_along(self.owned(cut), cut.axis, x, fill)

    def once(self, x: jax.Array, fold: Fold) -> jax.Array:
        """Turns a whole value into shares: the first piece has all of it."""
        return jnp.where(self.index + self.device == 0, x, fold.identity(x.dtype))

    def _start(self, cut: Cut) -> Any:
        return self.offset(cut) * cut.inner if cut.inner > 1 else self.offset(cut)

    def _first(self, cut: Cut) -> Any:
        return self.device * self.block(cut) + self.offset(cut)

    def _grid(self, cut: Cut) -> tuple[jax.Array, jax.Array, jax.Array]:
        shape = cut.outer, self.size(cut), cut.inner
        outer, row, inner = (lax.broadcasted_iota(np.int32, shape, i).ravel() for i in range(3))
        return outer, row + self._first(cut), inner


def select_along(keep: jax.Array, axis: int, x: jax.Array, other: Any) -> jax.Array:
    """Returns `x` where a vector of flags, laid along an axis, is true."""
    return jnp.where(lax.broadcast_in_dim(keep, x.shape, (axis,)), x, other)


def typed_as(x: jax.Array, aval: Any) -> jax.Array:
    """Types an array as varying over the devices that `aval` varies over."""
    return varying(x, tuple(aval.manual_axis_type.varying))


def to_blocks(x: jax.Array, cut: Cut, devices: int) -> jax.Array:
    """Unfolds a whole value, and repeats its edge rows until each device has a full block."""
    length, rows = cut.stop - cut.start, devices * -(-cut.rows // devices)
    x = x.reshape(cut.unfold(x.shape, length))
    if length == rows:
        return x
    row, inner = jnp.divmod(jnp.arange(rows * cut.inner), cut.inner)
    source = jnp.clip(row - cut.start, 0, length - 1) * cut.inner + inner
    return moved(jnp.take(on_device(x), source, cut.row_axis, mode="clip"), jax.typeof(x))


def from_blocks(blocks: jax.Array, cut: Cut, shape: tuple[int, ...]) -> jax.Array:
    start, stop = cut.start * cut.inner, cut.stop * cut.inner
    return lax.slice_in_dim(blocks, start, stop, axis=cut.row_axis).reshape(shape)
