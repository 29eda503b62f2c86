"""`microbatch`: its arguments, their checks, and the way from pytrees to the primitive."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from jtrain._src.core.checks import check_int
from jtrain._src.core.collectives import axis_names
from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import expanded, hoisted
from jtrain._src.core.sharding import data_axes_of, first_sharding
from jtrain._src.core.tree import PyTree, named_leaves
from jtrain._src.microbatch.compiler import on_mesh
from jtrain._src.microbatch.plan import Decision, Memory, Plan, Request, decide
from jtrain._src.microbatch.primitive import call, waits_for_lowering
from jtrain._src.microbatch.run import Devices
from jtrain._src.targets import finding

P = ParamSpec("P")
R = TypeVar("R")
_ARRAYS = jax.Array, jax.Ref, jax.core.Tracer, jax.ShapeDtypeStruct, np.ndarray, np.generic


def microbatch(
    fn: Callable[P, R],
    *,
    micro_batches: int | None = None,
    memory: Memory = None,
    in_axes: PyTree = None,
    mesh: jax.sharding.Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] | None = None,
) -> "Microbatched[P, R]":
    """Like `jax.jit(fn)`, but runs a piece at a time, in less memory.

    The result is that of `fn`, up to rounding. `fn` is traced on the whole batch, and need not be a
    sum over examples. Where it couples them, as batch norm and in-batch negatives do, the pieces
    are joined and another pass goes on from there. An operation that cannot be cut runs whole.

    Args:
      fn: any function that `jax.jit` can trace. Arguments that are not arrays are static.
      micro_batches: the number of pieces, which need not divide the batch. Given alone, it cuts the
        named axis and no other, for the least memory that at most 2.5 times the work can buy.
      memory: a budget in bytes for each device's temporaries. It asks for the least time that fits,
        by XLA's own count, and may cut any axis and compute values again. Under `jit`, that takes
        one more compilation. "auto" is what the device can give, less the arguments and results.
        It is the default unless `micro_batches` is given.
      in_axes: the axis to cut in each positional argument, or None, as for `jax.vmap`. The default
        is axis 0 of every array in the last argument. The axes may differ in length. With `memory`,
        it says only where to look first and what a mesh shards, and need name no axis.
      mesh: the mesh over which the cut axis is sharded. Each device cuts its own block.
      data_axes: the mesh's axis or axes that shard it. The default is the first.

    Returns:
      A function like `fn`. Its method `plan` takes the same arguments, runs nothing, and returns a
      `Plan`.

    Raises:
      ValueError: if an option is out of range. At the call, if `in_axes` does not fit the
        arguments, or if no plan fits the budget; the message then names the least that would.

    Warns:
      UserWarning: at the call, if an operation that runs whole loses most of the saving, or if
        the function runs whole because pieces would take more memory.

    Examples:
      >>> def loss(w, x):
      ...     return jnp.var(x @ w)  # Not a sum over examples.
      >>> w, x = jnp.ones(3), jnp.arange(30.0).reshape(10, 3)
      >>> grad = jt.microbatch(jax.grad(loss), micro_batches=4)
      >>> bool(jnp.allclose(grad(w, x), jax.grad(loss)(w, x)))
      True

    References:
      - Gao et al., Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup, 2021.
      - Chen et al., Training Deep Nets with Sublinear Memory Cost, 2016.
    """
    if not callable(fn):
        raise TypeError(f"microbatch takes a function, got {fn!r}.")
    if micro_batches is None and memory is None:
        memory = "auto"
    count = None if micro_batches is None else check_int("micro_batches", micro_batches)
    devices = Devices(mesh, data_axes_of(mesh, data_axes))
    return Microbatched(fn, in_axes, Request(count, check_budget(memory), devices))


def check_budget(memory: Any) -> Memory:
    if memory is None:
        return None
    if isinstance(memory, str) and memory == "auto":
        return "auto"
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(
            f'memory must be a number of bytes, such as 2 * 2**30, or "auto", got {memory!r}.'
        )
    if not 1 <= float(memory) < np.inf:
        raise ValueError(f"memory must be a positive number of bytes, such as 2**30, got {memory}.")
    return int(float(memory))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Frame:
    """A pytree without its arrays."""

    structure: Any
    leaves: tuple[tuple[type, Any] | None, ...]  # With their types, since 1 == 1.0 == True.

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.structure.unflatten([leaf[1] if leaf else next(rest) for leaf in self.leaves])


def _split(tree: PyTree) -> tuple[_Frame, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    static = tuple(None if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
    return _Frame(structure, static), [x for x in leaves if isinstance(x, _ARRAYS)]


class _Direct(NamedTuple):
    """A decision for one signature, with the constants that it takes and the results' frame."""

    decision: Decision
    consts: list[Any]
    results: _Frame


class Microbatched(Generic[P, R]):
    """What `microbatch` returns. Like a jitted function, it is traced once for each signature."""

    def __init__(self, fn: Callable[P, R], in_axes: PyTree, request: Request) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._in_axes, self._request = fn, in_axes, request

        def flat(frame: _Frame, arrays: list[Any]) -> tuple[_Frame, list[Any]]:
            args, kwargs = frame.fill(arrays)
            return _split(fn(*args, **kwargs))

        def microbatched(placed: Request, frame: _Frame, arrays: list[Any]) -> tuple[_Frame, Any]:
            arrays = on_mesh(arrays, request.devices.mesh)
            traced, (results, _) = self._trace(frame, arrays)
            return results, call(traced, arrays, self._axes(frame, arrays), placed)

        self._trace = jax.make_jaxpr(flat, return_shape=True)
        self._flat, self._jitted = jax.jit(flat), jax.jit(microbatched, static_argnums=0)
        self._decided: dict[Any, _Direct | None] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        frame, arrays = _split((args, kwargs))
        if direct := self._direct(frame, arrays):
            return direct.results.fill(direct.decision.jitted(*direct.consts, *arrays))
        frame, arrays = self._jitted(self._placed(frame, arrays), frame, arrays)
        return frame.fill(arrays)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Says how a call would run on the arguments' devices, and runs nothing.

        Arrays may be given as `jax.ShapeDtypeStruct`s. A budget is checked as it is for a call.
        """
        frame, arrays = _split((args, kwargs))
        if direct := self._direct(frame, arrays):
            return direct.decision.plan
        return self._decide(*hoisted(expanded(self._trace(frame, arrays)[0])), frame, arrays).plan

    def _direct(self, frame: _Frame, arrays: list[Any]) -> _Direct | None:
        """Outside of all transformations, the program that a budget was checked with is run."""
        if self._request.memory is None or not _is_eager() or not all(map(_is_array, arrays)):
            return None
        traced = self._flat.trace(frame, arrays)
        if (key := (traced.jaxpr, *map(finding.placement, arrays))) not in self._decided:
            jaxpr, consts = hoisted(expanded(traced.jaxpr))
            direct = None
            if waits_for_lowering(jaxpr):
                decision = self._decide(jaxpr, consts, frame, arrays, [*consts, *arrays])
                direct = _Direct(decision, consts, traced.out_info[0])
            self._decided[key] = direct
        return self._decided[key]

    def _decide(
        self, jaxpr: Any, consts: list[Any], frame: _Frame, arrays: list[Any], args: Any = None
    ) -> Decision:
        axes, request = self._axes(frame, arrays), self._placed(frame, arrays)
        target = request.target or finding.of_arrays([*arrays, *consts], request.devices.mesh)
        target = target._replace(certain=waits_for_lowering(jaxpr))
        return decide(jaxpr, [*[None] * len(consts), *axes], request, target, args)

    def _axes(self, frame: _Frame, arrays: list[Any]) -> list[int | None]:
        axes = _axes(self._in_axes, frame.fill(arrays)[0])
        if self._request.memory is None and all(axis is None for axis in axes):
            raise ValueError(
                "There is no axis to cut. Pass the batch, as arrays, in the last positional "
                "argument, name its axes with in_axes, or give memory, which finds axes itself."
            )
        return axes + [None] * (len(arrays) - len(axes))  # Keyword arguments are not cut.

    def _placed(self, frame: _Frame, arrays: list[Any]) -> Request:
        """Completes the request with what the arguments show of their sharding."""
        devices = self._request.devices
        mesh = devices.mesh or _explicit_mesh(arrays)
        if mesh is None or devices.layout.weights:
            return self._request
        axes = list(zip(arrays, self._axes(frame, arrays), strict=True))
        if devices.mesh is None:
            names = (jax.typeof(x).sharding.spec[axis] for x, axis in axes if axis is not None)
            devices = Devices(mesh, axis_names(next(filter(None, names), None)))
        weights = [x for x, axis in axes if axis is None and _is_array(x)]
        return self._request._replace(devices=devices.holding(weights))


def _is_array(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.core.ShapedArray)


def _is_eager() -> bool:
    """Says whether an operation would run now, and not be traced."""
    state = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return state == core.get_opaque_trace_state()


def _explicit_mesh(arrays: Sequence[Any]) -> Any:
    """Returns the Explicit mesh that is in the arguments' types or is set, if there is one."""
    found = first_sharding(arrays, lambda sharding: sharding.mesh.explicit_axes)
    mesh = found.mesh.abstract_mesh if found else jax.sharding.get_abstract_mesh()
    return mesh if mesh.explicit_axes else None


def _axes(in_axes: PyTree, args: tuple[Any, ...]) -> list[int | None]:
    """Returns the axis to cut, or None, for each array of the positional arguments."""
    given = (*[None] * (len(args) - 1), 0)[: len(args)] if in_axes is None else in_axes
    given = tuple(given) if isinstance(given, list) else given
    if type(given) is tuple and len(given) != len(args):
        raise ValueError(
            f"in_axes has {len(given)} entries, but the call has {len(args)} positional arguments. "
            "Give one for each, with None for those that are not cut."
        )
    axes: list[int | None] = []

    def spread(path: Any, axis: Any, tree: PyTree) -> None:
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral | None):
            raise TypeError(f"in_axes must hold ints and None, as for jax.vmap, got {axis!r}.")
        for name, leaf in named_leaves(tree, "args" + jax.tree_util.keystr(path)):
            if not isinstance(leaf, _ARRAYS):
                continue
            if axis is None or (in_axes is None and not leaf.shape):
                axes.append(None)
            elif -len(leaf.shape) <= int(axis) < len(leaf.shape):
                axes.append(int(axis) % len(leaf.shape))
            else:
                raise ValueError(
                    f"in_axes names axis {axis} of {name}, which has shape {leaf.shape}. Name an "
                    "axis that it has, or None to leave it whole."
                )

    try:
        pairs: Any = jax.tree.flatten_with_path(given, lambda node: node is None)
        parts = pairs[1].flatten_up_to(args)
    except ValueError as error:
        raise ValueError(
            f"in_axes must be a prefix of the tuple of positional arguments, as for vmap. {error}"
        ) from None
    for (path, axis), part in zip(pairs[0], parts, strict=True):
        spread(path, axis, part)
    return axes
