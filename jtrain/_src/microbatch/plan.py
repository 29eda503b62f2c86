"""What `microbatch` will do, for people to read."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax

from jtrain._src.core.extend import core
from jtrain._src.core.garbage import collected_afterwards
from jtrain._src.core.jaxprs import for_platform, prune
from jtrain._src.core.text import format_bytes
from jtrain._src.cpu.convolutions import with_fast_convolutions
from jtrain._src.microbatch import shortfall
from jtrain._src.microbatch.anchors import anchored
from jtrain._src.microbatch.auto import Budget, automatic
from jtrain._src.microbatch.budget import exceeds_whole, is_ample, within
from jtrain._src.microbatch.compiler import Compiler
from jtrain._src.microbatch.outline import outline
from jtrain._src.microbatch.run import Devices
from jtrain._src.microbatch.search import Choice, Search
from jtrain._src.microbatch.tree import Room, Tree
from jtrain._src.targets.target import Target

Memory: TypeAlias = int | Literal["auto"] | None


class Request(NamedTuple):
    """The arguments of `microbatch` that choose the cost.

    A caller may add bytes that it `held` itself, and stay `quiet` about losses below so many. One
    that has traced the arguments names the `target` that they lay on, for `plan` to go by. One
    that keeps more on each device than the function's arguments says how many bytes are `resident`.
    """

    micro_batches: int | None
    memory: Memory
    devices: Devices
    held: int = 0
    quiet: float = 0
    target: Target | None = None
    resident: int | None = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """How a function runs in pieces. `print` it for a tree, or draw it with `jtrain.plot.plan`.

    Attributes:
      micro_batches: how many pieces each device's examples are cut into, along the named axis.
      passes: how many loops over pieces there are, without those that lie inside others.
      work: the arithmetic, as a multiple of the whole function's.
      memory: each device's temporaries, in bytes. It is XLA's count if a budget was checked, and
        else an estimate.
      uncut: the large operations that run whole, each with its source line, the largest first.
      whole_memory: an estimate of the same, for the function run whole on one device.

    Examples:
      >>> total = jt.microbatch(lambda x: jnp.tanh(x @ jnp.ones((8, 512))).sum(), micro_batches=8)
      >>> plan = total.plan(jax.ShapeDtypeStruct((4096, 8), jnp.float32))
      >>> plan.micro_batches, plan.passes, plan.memory < plan.whole_memory / 4
      (8, 1, True)
    """

    micro_batches: int
    passes: int
    work: float
    memory: int
    uncut: tuple[str, ...]
    whole_memory: int
    _outline: tuple[str, ...] = dataclasses.field(repr=False)
    _notes: tuple[str, ...] = dataclasses.field(repr=False)
    _frontier: Callable[[], list[Choice]] = dataclasses.field(repr=False)

    def alternatives(self) -> list[tuple[int, float]]:
        """Returns `(memory, work)` of each plan that no other beats in both, the leanest first."""
        return [(choice.memory, choice.work) for choice in self._frontier()]

    def __str__(self) -> str:
        lines = [
            f"{_count(self.micro_batches, 'micro-batch')}, {_count(self.passes, 'pass')}, "
            f"{self.work:.2f} times the work, {format_bytes(self.memory)} of temporary memory "
            f"({format_bytes(self.whole_memory)} whole)"
        ]
        lines += self._outline
        return "\n".join([*lines, *(f"Runs whole: {op}" for op in self.uncut), *self._notes])


class Decision(NamedTuple):
    """A plan, and the function that follows it: plain, and `jitted` as XLA compiled it."""

    plan: Plan
    run: Callable[..., list[Any]]
    jitted: Callable[..., list[Any]]


def decide(
    jaxpr: Any,
    axes: Sequence[int | None],
    request: Request,
    target: Target,
    args: Sequence[Any] | None = None,
) -> Decision:
    """Chooses how to run a function on a target, and warns if the saving is lost.

    Args:
        jaxpr: The function, without constants.
        axes: The axis of each input that is cut.
        request: What the user asked for.
        target: What it will run on.
        args: The arguments of the call, if they are known and are not traced.
    """
    count, memory, devices = request[:3]
    traced, jaxpr = jaxpr, _adapted(jaxpr, target, lean=memory is not None or count != 1)
    compiler = Compiler(jaxpr, axes, devices, target, args)
    cuttable = _cuttable(jaxpr, target)
    searching = functools.partial(Search, cuttable, axes, target, devices.piece(1), request.held)
    budget = _budget(request, compiler, target)
    with collected_afterwards():  # Collecting on the way would double the time.
        search = searching()
        if budget is None:
            wanted = search.counted(count or 1)
        elif count in (None, 1) and is_ample(search, search.whole, budget.nbytes):
            # Nothing need be saved, so it gets the very program that no budget would give it.
            free = request._replace(micro_batches=1, memory=None, quiet=math.inf)
            return _noting(budget, decide(traced, axes, free, target, args))
        elif found := anchored(jaxpr):
            return _closing_over(*found, axes, request, target, args)
        else:
            wanted = within(Tree(search, Room(devices.mesh), {}), compiler, count, budget)
        in_vain = exceeds_whole(search, compiler, wanted)
    choice = search.whole if in_vain else wanted
    uncut = wanted.schedule.program.uncut if wanted.schedule else []
    uncut = sorted(uncut, key=lambda op: -shortfall.size(op, search))
    remedies = ((op.name, shortfall.remedy(op)) for op in uncut)
    notes = [f"About {name}: {remedy}" for name, remedy in dict.fromkeys(remedies) if remedy]
    if choice.exact:
        notes.append(f"XLA counted this memory, for {target.devices[0].device_kind}.")
    if in_vain:
        notes.append(f"It all runs whole, since {wanted.pieces} pieces would take more memory.")
    loops = choice.schedule.loops if choice.schedule else []
    plan = Plan(
        micro_batches=1 if choice.apart else choice.pieces,
        passes=len(loops) or 1,
        work=choice.work,
        memory=choice.memory,
        uncut=tuple(dict.fromkeys(map(repr, uncut))),
        whole_memory=search.whole.memory if choice.schedule else choice.memory,
        _outline=tuple(outline(choice)),
        _notes=tuple(notes),
        _frontier=lambda: searching().frontier(None),
    )
    heeded = memory is None and max(search.peak, wanted.memory - request.held) > request.quiet
    if heeded and (loss := shortfall.warning(search, wanted, count or 1, in_vain=in_vain)):
        warnings.warn(loss, stacklevel=2)
    run = functools.partial(choice.execute, jaxpr, devices)
    return _noting(budget, Decision(plan, run, compiler.jitted(choice)))


def _closing_over(
    jaxpr: Any, consts: Any, axes: Sequence[int | None], request: Request, target: Target, args: Any
) -> Decision:
    """Decides for a function whose first inputs are constants, and fills those in."""
    args = None if args is None else [*consts, *args]
    plan, *fns = decide(jaxpr, [*[None] * len(consts), *axes], request, target, args)
    return Decision(plan, *(functools.partial(fn, *consts) for fn in fns))


def _budget(request: Request, compiler: Compiler, target: Target) -> Budget | None:
    if request.memory == "auto":
        return automatic(compiler, target, request.held, request.resident)
    return None if request.memory is None else Budget(request.memory)


def _noting(budget: Budget | None, decision: Decision) -> Decision:
    """Ends a plan with where its budget came from, if the user did not name it."""
    if budget is None or not budget.origin:
        return decision
    notes = *decision.plan._notes, budget.origin
    return decision._replace(plan=dataclasses.replace(decision.plan, _notes=notes))


def _cuttable(jaxpr: Any, target: Target) -> Any:
    """Leaves the target's branches, without the zeros that stand for the others' residuals."""
    chosen = for_platform(jaxpr, target.platform if target.certain else None)
    return chosen if chosen is jaxpr or chosen.consts else core.ClosedJaxpr(prune(chosen), [])


def _adapted(jaxpr: Any, target: Target, *, lean: bool) -> Any:
    """Returns a function with its target's work-arounds, which spend memory unless `lean`."""
    return with_fast_convolutions(jaxpr, lean=lean) if target.platform == "cpu" else jaxpr


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'es' * (number != 1)}"
