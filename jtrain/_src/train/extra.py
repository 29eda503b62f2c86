"""The extra arguments of a loss, among which there may be second networks.

An NNX module changes when it is called. So its variables join the model state for one step, and
those that moved are written back afterwards, as `nnx.jit` does.
"""

import dataclasses
import sys
from typing import Any, NamedTuple

import jax

from jtrain._src.core.batch import Batch, Loss
from jtrain._src.core.checks import check_arrays
from jtrain._src.core.intake import for_device
from jtrain._src.core.tree import PyTree, find, is_array, named_leaves, overwritten, replace
from jtrain._src.nn.masked import with_mask, without_mask
from jtrain._src.nn.variables import put_together, taken_apart, values_of, within
from jtrain._src.sparse.stale import check_settled
from jtrain._src.train.call import LossFn
from jtrain._src.train.objective import as_loss
from jtrain._src.train.precision import computing_in
from jtrain._src.train.state import TrainState

_CLOSED_OVER = (
    "If the loss closes over an NNX module with dropout or batch norm, pass the module as an extra "
    "argument, as in step(state, batch, teacher), and take it after the batch."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A value that is compiled in, such as the activation function of an equinox module."""

    value: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Slot:
    """The place of an NNX module among the arguments."""

    name: str


class _Networks(NamedTuple):
    """All the NNX modules in one graph, so that the variables which they share stay shared."""

    graph: _Static
    variables: PyTree


class _Joined(NamedTuple):
    """The model state, and the variables of the NNX modules."""

    model: PyTree
    extra: PyTree


def checked_extra(extra: tuple[Any, ...]) -> tuple[PyTree, ...]:
    """Returns arguments that `jit` accepts. If there are NNX modules, they come last, as one."""

    def filtered(name: str, module: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf if is_array(leaf) else _Static(leaf), module)

    for name, state in find(extra, TrainState, "extra").items():
        check_settled(state.params, f"{name}.params")
    if modules := _modules(extra):
        extra = replace(extra, _nnx_kinds(), lambda name, x: _Slot(name) if name in modules else x)
        graph, variables = sys.modules["flax.nnx"].split(modules)
        extra = (*extra, _Networks(_Static(graph), variables))
    extra = for_device(replace(extra, _loaded("equinox", "Module"), filtered), "extra")
    check_arrays(extra=extra)
    check_settled(extra, "extra")
    return extra


def has_networks(extra: tuple[PyTree, ...]) -> bool:
    """Says whether there are NNX modules in what `checked_extra` returned."""
    return bool(extra) and isinstance(extra[-1], _Networks)


def advanced(extra: tuple[PyTree, ...], moved: dict[str, jax.Array]) -> tuple[PyTree, ...]:
    """Returns what `checked_extra` would once `moved` has been written back."""
    if not moved:
        return extra
    return (*extra[:-1], extra[-1]._replace(variables=overwritten(extra[-1].variables, moved)))


def write_back(extra: tuple[Any, ...], moved: dict[str, jax.Array]) -> None:
    """Updates the caller's own NNX modules. Each variable stays on the devices that it was on."""

    def updated(path: Any, old: Any) -> Any:
        new = moved.get(jax.tree_util.keystr(path), old)
        placed = not isinstance(old, jax.core.Tracer) and getattr(old, "committed", False)
        return jax.device_put(new, old.sharding) if placed and new is not old else new

    if moved:
        nnx, modules = sys.modules["flax.nnx"], _modules(extra)
        nnx.update(modules, jax.tree.map_with_path(updated, nnx.state(modules)))


class Bound:
    """A function with its extra arguments, while it is traced.

    Attributes:
      call: `(params, state, variables, batch)` to the result, and the variables as it left them.
      variables: those of the NNX modules, as plain trees, or None if there are no such modules.
    """

    def __init__(self, fn: LossFn, extra: tuple[PyTree, ...], dtype: Any = None) -> None:
        self._fn, self._args, self.variables = fn, extra, None
        self.call = computing_in(dtype, self._call)
        if has_networks(extra):
            self._nnx, self._args = sys.modules["flax.nnx"], extra[:-1]
            static, self._given = extra[-1]
            modules = self._nnx.merge(static.value, self._given, copy=True)
            self._graph, self.variables = taken_apart(modules, ...)

    def _call(
        self, params: PyTree, state: PyTree, variables: PyTree, batch: Batch
    ) -> tuple[Any, PyTree]:
        modules = {}
        if variables is not None:
            modules = self._nnx.merge(self._graph, with_mask(variables, batch.mask), copy=True)
        try:
            result = self._fn(params, state, batch, *_filled(self._args, modules))
        except _loaded("flax.errors", "TraceContextError") as error:
            error.add_note(_CLOSED_OVER)
            raise
        if variables is None:
            return result, None
        return result, without_mask(within(values_of(modules, ...)[0], variables))

    def joined(self, state: PyTree) -> PyTree:
        """Returns the state that `loss_fn` takes."""
        return state if self.variables is None else _Joined(state, self.variables)

    def loss_fn(self, params: PyTree, state: PyTree, batch: Batch) -> Loss:
        if self.variables is None:
            return self.call(params, state, None, batch)[0]
        result, variables = self.call(params, state.model, state.extra, batch)
        loss = as_loss(result)
        return loss._replace(state=_Joined(loss.state, variables))

    def parted(self, joined: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        """Undoes `joined`. Returns the model state, and what moved, for `write_back`."""
        if self.variables is None:
            return joined, {}
        return joined.model, self.moved(joined.extra)

    def moved(self, variables: PyTree) -> dict[str, jax.Array]:
        """Returns the variables that are not those given, by the names that flax has for them."""
        old = dict(named_leaves(self._given, ""))
        new = named_leaves(self._nnx.state(put_together(self._graph, variables)), "")
        return {name: leaf for name, leaf in new if leaf is not old[name]}


def _filled(args: tuple[PyTree, ...], modules: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the arguments as the caller gave them."""
    kinds: Any = _Static | _Slot
    return replace(args, kinds, lambda _, x: modules[x.name] if isinstance(x, _Slot) else x.value)


def _modules(extra: tuple[Any, ...]) -> dict[str, Any]:
    """Finds what a loss may change in place. An `nnx.State` is plain data, as parameters are."""
    found = find(extra, _nnx_kinds()).items()
    return {name: x for name, x in found if not isinstance(x, _loaded("flax.nnx", "State"))}


def _nnx_kinds() -> Any:
    return tuple(_loaded("flax.nnx", name) for name in ("Pytree", "Variable", "State"))


def _loaded(module: str, name: str) -> Any:
    """Returns a library's class for `isinstance`. Nothing is one if the library is not imported."""
    return getattr(sys.modules.get(module), name, ())
