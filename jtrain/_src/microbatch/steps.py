"""Chooses the scans whose steps are computed again, and the blocks in which they are.

After `grad`, one scan stacks what each step computed, and another reads that backwards. A second
derivative links four scans so. `sweeps.py` runs such a group without its stacks, and blocks within
blocks take memory that grows with the logarithm of the length.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Container
from typing import Any

import jax

from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import hoisted, prune
from jtrain._src.core.text import format_bytes
from jtrain._src.microbatch import costs, sweeps
from jtrain._src.microbatch.graph import Graph, Op, Value, flatten, nbytes
from jtrain._src.microbatch.sweeps import NO_CARRIES, Group, operands, stacked
from jtrain._src.targets.target import Cost

# Each level runs the forward scan once more.
_MOST_LEVELS = 5
# A block's length moves by up to this factor to divide the steps, which spares a second loop.
_ROUNDING = 1.5
# For no more steps than these, a second level of blocks would save next to no carries.
_FEW_CARRIES = 7
# A scan that stacks no more than so many carries for each step gains nothing from single steps.
_LEAN = 2
# Single steps in the place of a block of at most this length take little more memory.
_SHORT_BLOCK = 5
# Few steps with large carries, such as layers, gain little from more levels. As a last resort, no
# carry is kept within blocks of these lengths, which costs half a block's work for each step.
_FEW_STEPS, _BARE_BLOCKS = 128, (4, 8)


@dataclasses.dataclass(frozen=True, eq=False)
class Rearranged:
    """A function with the lengths of the blocks, from the outermost in, for groups of its scans."""

    graph: Graph
    blocks: dict[Group, tuple[int, ...]]

    def traced(self) -> core.ClosedJaxpr:
        types = (value.aval for value in self.graph.inputs)
        traced = jax.make_jaxpr(functools.partial(sweeps.run, self.graph, self.blocks))(*types)
        pure, consts = hoisted(traced)
        # Loops within a step still stack the residuals that are not kept now.
        pruned = core.jaxpr_as_fun(core.ClosedJaxpr(prune(pure), []))
        return jax.make_jaxpr(functools.partial(pruned, *consts))(*traced.in_avals)

    @property
    def described(self) -> tuple[str, ...]:
        def lengths(sizes: tuple[int, ...]) -> str:
            return ", then ".join(str(size or "from their start") for size in sizes)

        return tuple(
            f"{group.length} steps computed again, in blocks of {lengths(sizes)}, with "
            f"{format_bytes(group.carried)} kept for each: {group.scans[0].described()}"
            for group, sizes in self.blocks.items()
        )

    @property
    def uncounted(self) -> Cost:
        """The cost that its trace does not show, since a `while` counts as one turn."""
        bare = {group: sizes[-2] for group, sizes in self.blocks.items() if NO_CARRIES in sizes}
        return costs.total(
            costs.of_op(group.scans[0]).repeated((size - 1) / 2 - 1) for group, size in bare.items()
        )

    @property
    def stacking(self) -> Cost:
        """The cost of writing and reading the stacks of the innermost blocks."""
        stacks = (nbytes(group.stacks) for group, sizes in self.blocks.items() if sizes[-1] > 1)
        return Cost(moved=2 * sum(stacks))

    @property
    def longest_block(self) -> int:
        return max((sizes[0] for sizes in self.blocks.values()), default=1)


def rearrangements(jaxpr: Any, spared: int = 1) -> list[Rearranged]:
    """Returns forms of a function with loops that take ever less memory and more work.

    The first computes no step again. None does so for a scan of at most `spared` steps.
    """
    graph = flatten(jaxpr)
    if not any(op.name in ("scan", "while", "cond") for op in graph.ops):
        return []
    forms: dict[Any, None] = {(): None}
    for groups in (_pairs(graph), _groups(graph, _private(graph))):
        groups = [group for group in groups if group.length > spared]
        for levels, single in itertools.product(range(1, _MOST_LEVELS + 1), (True, False)):
            forms[tuple((g, sizes) for g in groups if (sizes := _blocks(g, levels, single)))] = None
    pairs = [pair for pair in _pairs(graph) if max(spared, _BARE_BLOCKS[-1]) < pair.length]
    for size in _BARE_BLOCKS if all(pair.length <= _FEW_STEPS for pair in pairs) else ():
        forms[tuple((pair, (size, NO_CARRIES)) for pair in pairs)] = None
    return [Rearranged(graph, dict(form)) for form in forms]


def without_residuals(
    graph: Graph, scans: Container[Op], small: float, in_blocks: bool
) -> Rearranged | None:
    """Returns a form in which some scans stack only carries for their gradients, if that saves.

    They stack one for each step, or `in_blocks` about twice the root of that many.
    """
    blocks: dict[Group, tuple[int, ...]] = {}
    for group in _groups(graph, _private(graph)) if scans else ():
        if nbytes(group.stacks) <= small or not any(scan in scans for scan in group.scans):
            continue
        if in_blocks and group.length > _FEW_CARRIES:
            blocks[group] = _near(group.length, math.sqrt(group.length)), 1
        elif _carries_a_step(group) > _LEAN:
            blocks[group] = (1,)
    return Rearranged(graph, blocks) if blocks else None


def public_stacks(graph: Graph) -> list[Value]:
    """Returns the stacks of scans that some operation reads whole."""
    private, read = _private(graph), {value for op in graph.ops for value in op.inputs}
    stacks = (x for op in graph.ops if op.name == "scan" for x in stacked(op))
    return [x for x in stacks if x in read and x not in private]


def _private(graph: Graph) -> dict[Value, set[Op]]:
    """Returns the stacks of scans that nothing reads but other scans, step by step, with those."""
    scans = [op for op in graph.ops if op.name == "scan"]
    readers: dict[Value, set[Op]] = {x: set() for scan in scans for x in stacked(scan)}
    public = set(graph.outputs)
    for op in graph.ops:
        consts, carries, xs = operands(op) if op.name == "scan" else (op.inputs, [], [])
        public.update(consts + carries)
        for x in filter(readers.__contains__, xs):
            readers[x].add(op)
    return {x: ops for x, ops in readers.items() if ops and x not in public}


def _groups(graph: Graph, stacks: dict[Value, set[Op]]) -> list[Group]:
    """Returns the sets of scans that some stacks link."""
    linked: dict[Op | None, set[Op | None]] = collections.defaultdict(set)
    for x, readers in stacks.items():
        members = {x.op, *readers}.union(*(linked[op] for op in [x.op, *readers]))
        linked.update(dict.fromkeys(members, members))
    scans = [op for op in graph.ops if op in linked]
    found = (tuple(op for op in scans if op in linked[scan]) for scan in scans)
    return [Group(ops, frozenset(x for x in stacks if x.op in ops)) for ops in dict.fromkeys(found)]


def _pairs(graph: Graph) -> list[Group]:
    """Pairs each scan with the one that reads the most of it backwards, and leaves other stacks.

    Of scans that feed each other, each then runs again once, and not once for each after it.
    """
    links: dict[tuple[Op, Op], list[Value]] = collections.defaultdict(list)
    for x, (back, *others) in _private(graph).items():
        if x.op and not others and x.op.params["reverse"] != back.params["reverse"]:
            links[x.op, back].append(x)
    pairs: list[Group] = []
    for scans in sorted(links, key=lambda scans: -nbytes(links[scans])):
        if not any(scan in pair.scans for pair in pairs for scan in scans):
            pairs.append(Group(scans, frozenset(links[scans])))
    return sorted(pairs, key=lambda pair: graph.ops.index(pair.scans[0]))


def _carries_a_step(group: Group) -> float:
    """Returns what each step stacks, as a multiple of what it carries."""
    return max(nbytes(group.stacks) / max(group.length, 1), 1) / max(group.carried, 1)


def _blocks(group: Group, levels: int, single: bool) -> tuple[int, ...]:
    """Returns the blocks' lengths, from the outermost in, so that each level holds as much.

    An outer level holds a carry for each block, and the innermost the stacks of its steps. With
    `single`, a short innermost block shrinks to one step, which is faster as it stacks nothing.
    """
    length, sizes = group.length, []
    for left in range(levels if length > 1 else 0, 0, -1):
        innermost = max((length / _carries_a_step(group) ** left) ** (1 / (left + 1)), 1)
        innermost = 1 if single and innermost <= _SHORT_BLOCK else innermost
        wanted = length / (length / min(innermost, length)) ** (1 / left)
        if 0 < (size := _near(length, wanted)) < length:
            sizes.append(length := size)
    return tuple(sizes)


def _near(length: int, wanted: float) -> int:
    """Returns a block's length near the wanted one, which divides the steps if any near does."""
    near = range(math.ceil(wanted / _ROUNDING), math.floor(wanted * _ROUNDING) + 1)
    dividing = [size for size in near if length % size == 0]
    return min(dividing, key=lambda n: abs(math.log(n / wanted)), default=round(wanted))
