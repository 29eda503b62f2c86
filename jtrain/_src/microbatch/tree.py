"""Plans a function whose named axis is not enough: along other axes, and again inside each part.

One level of a plan is one cut, with its loops. A stretch that is still too large, inside a loop or
between two, is a function like any other, and gets a tree of its own in the memory that is left.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jtrain._src.core.jaxprs import without_checkpoints
from jtrain._src.core.programs import described
from jtrain._src.microbatch import costs
from jtrain._src.microbatch.axes import promising
from jtrain._src.microbatch.control import partition
from jtrain._src.microbatch.cuts import Piece
from jtrain._src.microbatch.depth import Depth
from jtrain._src.microbatch.graph import Graph, Value, flatten
from jtrain._src.microbatch.refining import Refinement
from jtrain._src.microbatch.rules.cost import FUSED
from jtrain._src.microbatch.run import Devices
from jtrain._src.microbatch.schedule import Refined, Scheduler
from jtrain._src.microbatch.search import MANY_PASSES, MARGIN, Choice, Search, Space
from jtrain._src.microbatch.sinking import Operand, sinkable, sunk
from jtrain._src.microbatch.steps import Rearranged, public_stacks, rearrangements
from jtrain._src.microbatch.stepwise import step_by_step

# So many other axes are tried, and fewer if that would mean partitioning more operations than so.
_MOST_AXES, _MOST_OPERATIONS = 4, 12_000
# The most promising of them are also tried with further cuts inside.
_OUTER_AXES = 2
# A choice of at most so many times the work is not compared with those of further cuts.
_FAIR = 2
# Around parts that are planned again, about so many of the caps on stored bytes are tried.
_CAPS = 3
# Where loops run again, one may load and store this share of the aim, and hold as much in a turn.
_ONE_LOOP = 1 / 4
# To find the least memory, the budget is cut by each of these in turn, for as long as a plan fits.
_DESCENT = 1 / 8, 1 / 2, 9 / 10
# If the named axis leaves less than this share of a long function's memory, a refusal names that.
_LEAN = 1 / 256
# With many passes, it does so if the named axis leaves less than this.
_SOME = 1 / 4
# As a last resort, a loop is rewritten if a constant or a stack of it takes this share of the aim.
_LARGE = 1 / 4
# No plan does more than so many times the function's work.
_HOPELESS = 16


class Room(NamedTuple):
    """What a tree may still do.

    Attributes:
        mesh: The mesh that its values lie on. Within a piece there is none.
        cuts: How many cuts may nest: for a batch, its positions, and the words at each.
        spared: Scans of at most so many steps are not computed again. They may be the blocks of
            one that is.
    """

    mesh: Any = None
    cuts: int = 3
    spared: int = 1


class Tree:
    """All choices for one function. It answers as a `Search` does, which is its first level.

    Args:
        named: The search along the axis that the user named, which may be none.
        room: What it may do.
        known: The trees of the parts that have been met so far. Layers that are alike share one.
    """

    def __init__(self, named: Search, room: Room, known: dict[Hashable, "Tree"]) -> None:
        self.named, self._room, self._known = named, room, known
        self.whole, self.held, self.devices = named.whole, named.held, named.devices
        self._deeper = functools.cache(self._search)
        self._rearranged = functools.cache(self._tree_of)
        self._stepwise = functools.cache(lambda stack: self._like(step_by_step(self._graph, stack)))
        self._sunk = functools.cache(lambda chosen: self._like(sunk(self._graph, chosen)))

    def fastest(self, count: int | None, memory: int, aim: int) -> Choice | None:
        """Returns the fastest choice that needs at most `aim` of a budget, or None.

        One along the named axis alone goes first, since that is what the user expects. It must
        compete if it has dear joins inside a loop, as the rows of a simulation's grid would.
        """
        alone = self.named.fastest(count, memory, aim) if self._is_cut(count) else None
        if alone and not (alone.schedule and alone.schedule.inner and alone.work > _FAIR):
            return alone
        # A long function's further cuts start from the partition that was just made.
        other = self._deeper(count, memory if self.named.is_long else _rounded(memory), aim)
        return _fastest([alone, other]) or alone

    def leanest(self, count: int | None, slack: float) -> list[Choice]:
        """Returns a few choices, of which XLA is likely to give one the least memory of all."""
        found = self.named.leanest(count, slack) if self._is_cut(count) else [self.whole]
        best = found[0]
        for share in self._descent(best):
            while choice := self._deeper(count, _rounded(aim := int(best.needs * share)), aim):
                best = choice
        leaner = [] if best is found[0] else [best]
        return leaner + [choice for choice in found if choice.memory <= best.memory * slack]

    def _descent(self, named: Choice) -> Sequence[float]:
        """Each step plans the function anew, so a long one takes few of them, or none."""
        if named.schedule and len(named.schedule.loops) > MANY_PASSES:
            return () if named.memory < self.whole.memory * _SOME else _DESCENT[:1]
        if not self.named.is_long:
            return _DESCENT
        return () if named.memory < self.whole.memory * _LEAN else _DESCENT[:-1]

    def fitting(self, aim: int) -> Choice | None:
        """Returns the fastest choice for a part, which has no named axis."""
        return self.whole if self.whole.needs <= aim else self._deeper(None, _rounded(aim), aim)

    def _search(self, count: int | None, memory: int, aim: int) -> Choice | None:
        """Looks beyond one cut along the named axis. `memory` says which values count as small."""
        if aim <= self.held * MARGIN:
            return None
        best, is_cut = None, self._is_cut(count)
        # A count that was asked for, and a mesh, bind the outermost cut to the named axis.
        is_free = not is_cut or (count is None and self.devices == 1)
        if is_cut:
            space = self.named.beside(memory, count)
            best = self._further(space, aim)
            if space.is_deep:  # Other axes would take as long to plan, and depth alone does not.
                whole = self._uncut_over_depth(aim) if is_free and not best else None
                return best or (whole and whole._replace(apart=Devices(self._room.mesh)))
        if is_free:
            apart = _fastest([self._in_place(aim), self._uncut_over_depth(aim)])
            apart = _fastest([apart, self._along_others(memory, aim, _fastest([best, apart]))])
            best = _fastest([best, apart and apart._replace(apart=Devices(self._room.mesh))])
        return best or self._rewritten(count, memory, aim)

    def _is_cut(self, count: int | None) -> bool:
        """Says whether there is a loop along the named axis."""
        pairs = zip(self.named.jaxpr.in_avals, self.named.axes, strict=True)
        long = any(axis is not None and aval.shape[axis] > 1 for aval, axis in pairs)
        return long and (count != 1 or self.devices > 1)

    def _along_others(self, memory: int, aim: int, rival: Choice | None) -> Choice | None:
        """Returns a choice along another axis. It looks for none that is slower than a `rival`."""
        if not self._room.cuts:
            return None
        found = None
        for search in self._others:
            limit = min((choice.seconds for choice in (rival, found) if choice), default=math.inf)
            found = _fastest([found, search.fastest(None, memory, aim, limit)])
        if (best := _fastest([found, rival])) and best.work <= _FAIR:
            return found
        outer = self._others[: 1 if best else _OUTER_AXES]
        further = (self._further(search.beside(memory, None), aim) for search in outer)
        return _fastest([found, next(filter(None, further), None)])

    def _rewritten(self, count: int | None, memory: int, aim: int) -> Choice | None:
        """The user's checkpoints and loops stay as they are, unless nothing fits that way."""
        for tree, notes in self._rewritings(aim * _LARGE):
            if tree and (choice := tree.fastest(count, memory, aim)):
                work = choice.work * tree.named.work / self.named.work
                return _fastest([choice._replace(work=work, recomputed=notes + choice.recomputed)])
        return None

    def _rewritings(self, large: float) -> Iterator[tuple["Tree | None", tuple[str, ...]]]:
        """Yields other ways to write the function, each with its lines for the plan."""
        yield self._opened, ()
        if constants := {key: v for key, v in self._sinkable.items() if v.nbytes > large}:
            notes = _notes("computed again in each turn of a loop", constants.values())
            yield self._sunk(frozenset(constants)), notes
        stack = max(public_stacks(self._graph), key=lambda value: value.nbytes, default=None)
        if stack and stack.nbytes > large:
            yield self._stepwise(stack), _notes("its outputs are read step by step", [stack])

    @functools.cached_property
    def _opened(self) -> "Tree | None":
        return self._like(without_checkpoints(self.named.jaxpr))

    @functools.cached_property
    def _graph(self) -> Graph:
        return flatten(self.named.jaxpr)

    @functools.cached_property
    def _sinkable(self) -> dict[Operand, Value]:
        return sinkable(self._graph)

    def _like(self, jaxpr: Any) -> "Tree | None":
        if jaxpr is None or jaxpr is (old := self.named).jaxpr:
            return None
        return Tree(Search(jaxpr, old.axes, old.target, old.one, old.held), self._room, self._known)

    @functools.cached_property
    def _others(self) -> list[Search]:
        named, graph = self.named, self._graph
        tried = {(index, axis) for index, axis in enumerate(named.axes) if axis is not None}
        new = [axes for axes in promising(graph) if tried.isdisjoint(enumerate(axes))]
        many = min(_MOST_AXES, max(_MOST_OPERATIONS // max(len(graph.ops), 1), 1))
        return [self._searching(named.jaxpr, axes, self.held) for axes in new[:many]]

    def _further(self, space: Space, aim: int) -> Choice | None:
        """Returns a choice that does more than cut along one axis."""
        if space.is_deep:
            joins_fit = space.scheduler.largest_join(space.piece(space.counts[-1])) <= aim
            return _over_depth(space, aim) if joins_fit else None
        return _fastest([self._inside_pieces(space, aim), _over_depth(space, aim)])

    def _inside_pieces(self, space: Space, aim: int) -> Choice | None:
        """Cuts along one axis, and plans again the stretches that are still too large."""
        if self._room.cuts < 2:
            return None
        search, parts = space.search, self._parts(self._room.cuts - 1)

        def refined(cap: float, count: int, loops: bool) -> Choice | None:
            if space.scheduler.is_too_long(cap):
                return None
            choice = space.at(cap, count)
            if not (choice.schedule and choice.schedule.loops):
                return None
            refinement = Refinement(search, choice, aim, parts)
            return refinement.result(space.scheduler.inside, replan_loops=loops)

        *coarser, finest = space.counts
        highest, *lower = space.caps
        lower = [cap for cap in lower if cap <= aim * search.devices / 2]
        for cap in [highest, *lower[:: max(len(lower) // _CAPS, 1)], *lower[-1:]]:
            if refined(cap, finest, False):
                # Only what lies between the loops was too large, so they may have fewer pieces.
                return next(filter(None, (refined(cap, n, False) for n in [*coarser, finest])))
            if choice := refined(cap, finest, True):
                return choice
        return None

    def _in_place(self, aim: int) -> Choice | None:
        """Plans the bodies of the user's loops where they stand, and what lies between them."""
        for form in self._forms:
            tree = self._rearranged(form)
            choice: Choice | None = tree._uncut
            if tree.whole.needs > aim:
                parts = tree._parts(self._room.cuts)
                choice = Refinement(tree.named, tree._uncut, aim, parts).result()
                choice = choice or (tree._uncut_over_depth(aim) if form.described else None)
            if choice:
                work = choice.work * tree.named.work + costs.work(form.uncounted)
                more = form.uncounted + form.stacking
                return choice._replace(
                    work=work / self.named.work,
                    seconds=choice.seconds + self.named.target.rates.seconds(more),
                    recomputed=form.described + choice.recomputed,
                )
        return None

    @functools.cached_property
    def _forms(self) -> list[Rearranged]:
        return rearrangements(self.named.jaxpr, self._room.spared)

    def _tree_of(self, form: Rearranged) -> "Tree":
        room = self._room._replace(spared=max(self._room.spared, form.longest_block))
        return Tree(self._searching(form.traced(), held=self.held), room, self._known)

    @functools.cached_property
    def _uncut(self) -> Choice:
        """The whole function, as a schedule without loops."""
        program = partition(self.named.jaxpr, [None] * len(self.named.axes), math.inf, 1)
        return self.whole._replace(schedule=Refined(program, (), [program.nodes]))

    def _uncut_over_depth(self, aim: int) -> Choice | None:
        """No order helps if one kernel's result is too large, which is quicker to see."""
        results = set(self._graph.outputs)
        made = (value for op in self._graph.ops if op.name not in FUSED for value in op.outputs)
        is_hopeless = any(v.nbytes > aim and not (v in results or v.on_host) for v in made)
        return None if is_hopeless else self._depth.within(aim)

    @functools.cached_property
    def _depth(self) -> Depth:
        assert self._uncut.schedule
        scheduler = Scheduler(self._uncut.schedule.program, self.named.target)
        return Depth(Space(self.named, scheduler, 1), self._uncut)

    def _parts(self, cuts: int) -> Any:
        """Returns a function from a stretch, and whether that is in a piece, to its tree."""

        def part(program: Any, in_piece: bool) -> Tree:
            room = self._room._replace(cuts=cuts, mesh=None if in_piece else self._room.mesh)
            if (key := (described(program), room)) not in self._known:
                self._known[key] = Tree(self._searching(program), room, self._known)
            return self._known[key]

        return part

    def _searching(self, jaxpr: Any, axes: Sequence[int | None] = (), held: int = 0) -> Search:
        axes = axes or list(itertools.repeat(None, len(jaxpr.in_avals)))
        return Search(jaxpr, axes, self.named.target, Piece(1), held, unrolls=False)


def _over_depth(space: Space, aim: int) -> Choice | None:
    """Cuts along one axis, and runs some of the loops and of what lies between them again."""
    choice = space.modest(aim * _ONE_LOOP)
    return choice and Depth(space, choice).within(aim)


def _notes(what: str, values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"{what}: {value.op.described()}" for value in values if value.op))


def _rounded(aim: int) -> int:
    """Budgets within a factor of four share their partitions."""
    return 4 ** round(math.log(max(aim, 1), 4))


def _fastest(choices: Iterable[Choice | None]) -> Choice | None:
    sane = (choice for choice in choices if choice and choice.work <= _HOPELESS)
    return min(sane, key=lambda choice: choice.seconds, default=None)
