"""Holds a choice to its budget, and to the whole function's memory, by XLA's own count.

The estimate cannot know how XLA will order, fuse and copy. It proposes, and the compiler decides.
"""

from jtrain._src.core.text import format_bytes
from jtrain._src.microbatch.auto import Budget, way_out
from jtrain._src.microbatch.compiler import Compiler
from jtrain._src.microbatch.graph import flatten
from jtrain._src.microbatch.outline import largest_held, outline
from jtrain._src.microbatch.search import FEW_BYTES, MARGIN, Choice, Search
from jtrain._src.microbatch.tree import Tree

# A budget of so many times the estimate and the largest value is not worth a compilation.
_AMPLE = 4
# After a miss, the search aims this much lower than the miss alone suggests.
_RETREAT = 0.9
# XLA may take less than the estimate, by up to this factor.
_DOUBT = 1.3
# A choice that the estimate does not vouch for is worth a compilation if it is much faster than one
# that it does. Each pair is how far it may need more than the budget, and how many times as fast.
_WORTH = 1.04
_GAMBLES = (_DOUBT, 1.25), (MARGIN, _WORTH)
# XLA's count leaves out what its libraries allocate, so it may undercut the estimate only so far.
_TRUSTED = 2
# The estimate can be off by this factor for a loop in place, whose carry XLA may or may not copy.
_IN_PLACE_MARGIN = 2
# Less than this share of a budget is not worth another search.
_UNUSED = 1 / 8


def within(search: Tree, compiler: Compiler, count: int | None, budget: Budget) -> Choice:
    """Returns the fastest choice that fits, or raises with the least budget that one would fit."""
    memory = budget.nbytes

    def fitting(choice: Choice) -> Choice | None:
        if is_ample(search.named, choice, memory):
            return choice
        counted = _counted(search, compiler, choice)
        return counted if counted.needs <= memory else None

    wanted_whole = search.devices == 1 and count in (None, 1)
    if wanted_whole and search.whole.memory <= memory * _DOUBT and (found := fitting(search.whole)):
        return found

    def filling(choice: Choice, spare: int = 0) -> Choice | None:
        """Where XLA leaves much of the budget unused, less may be computed again."""
        if not (found := fitting(choice)) or (unused := memory - spare - found.needs) < 0:
            return None
        if unused < memory * _UNUSED or not (found.exact and found.recomputed):
            return found
        bold = search.fastest(count, memory, min(choice.needs + unused, memory * _TRUSTED))
        is_faster = bold and bold.seconds * _WORTH < found.seconds
        return (bold and is_faster and filling(bold, search.held)) or found

    hopeful = search.fastest(count, memory, int(memory * _DOUBT))
    choice = safe = hopeful and search.fastest(count, memory, memory)
    for excess, gain in _GAMBLES if hopeful else ():
        bold = search.fastest(count, memory, int(memory * excess))
        is_faster = bold and (not safe or bold.seconds * gain < safe.seconds)
        # For mere speed, a step leaves its optimizer room for one more copy of the gradient.
        if bold and is_faster and (found := filling(bold, search.held if safe else 0)):
            return found

    while choice:
        if found := filling(choice):
            return found
        aim = choice.needs * memory / _counted(search, compiler, choice).needs * _RETREAT
        choice = search.fastest(count, memory, int(aim))

    # By the estimate nothing fits. These do not depend on the budget, so the one named holds.
    resorts = search.leanest(count, _DOUBT)
    for choice in resorts:
        if found := fitting(choice):
            # The estimate was too high, and so may be that of a faster choice.
            aim = int(memory * min(choice.needs / max(found.needs, 1), _TRUSTED))
            faster = search.fastest(count, memory, aim) if found.exact else None
            return (faster and fitting(faster)) or found
    leanest = min((_counted(search, compiler, c) for c in resorts), key=lambda c: c.needs)
    raise ValueError(_refusal(search, leanest, count, budget))


def _refusal(tree: Tree, leanest: Choice, count: int | None, budget: Budget) -> str:
    memory, origin = budget
    fix = "Give more micro_batches or a larger budget." if count else "Give a larger budget."
    if origin:
        fix = f"{origin} {'Leave micro_batches out.' if count else way_out(tree.named.target)}"
    lines = [
        f"Nothing fits memory={memory} ({format_bytes(memory)}). The least that would is "
        f"memory={leanest.needs} ({format_bytes(leanest.needs)}). {fix}"
    ]
    if held := largest_held(leanest, flatten(tree.named.jaxpr)):
        lines += ["The largest values that the leanest plan holds whole are:", *held]
    return "\n".join(lines + (["It runs:", *steps] if (steps := outline(leanest)) else []))


def is_ample(search: Search, choice: Choice, memory: int) -> bool:
    """Says whether a choice would fit even if its estimate were far off."""
    if _AMPLE * (choice.memory + search.largest) > memory:
        return False
    return search.unfused / (choice.pieces * search.devices) + search.held <= memory


def exceeds_whole(search: Search, compiler: Compiler, choice: Choice) -> bool:
    """Says whether pieces would take more memory than the whole function, beyond a few bytes."""
    if choice.schedule is None or choice.pieces == 1:
        return False
    # On a mesh, XLA's own partitioner would also have to hold totals and to gather weights.
    if search.devices > 1 and not choice.schedule.program.uncut:
        return False
    own, whole = choice.memory - search.held, search.whole.memory - search.held
    margin = _IN_PLACE_MARGIN if choice.schedule.inner else MARGIN
    if own <= FEW_BYTES or own * margin <= whole:
        return False
    own, whole = (_counted(search, compiler, c).memory for c in (choice, search.whole))
    return own > whole + FEW_BYTES


def _counted(search: Search | Tree, compiler: Compiler, choice: Choice) -> Choice:
    """Returns a choice with XLA's count in the place of the estimate, if XLA can be asked."""
    taken = None if choice.exact else compiler.temporaries(choice)
    return choice if taken is None else choice._replace(memory=taken + search.held, exact=True)
