"""Which arrays XLA is likely to keep in buffers, and when it runs each kernel.

Most values of a traced program never exist, because XLA fuses them into the kernels that read them.
This follows its rules in outline, by the `Habits` of a target. It goes by the sizes of whole
values, so that one answer serves every count of pieces.
"""

from collections.abc import Collection

from jtrain._src.microbatch.kernels import Array, Role, Step, is_narrow
from jtrain._src.microbatch.rules.cost import EXPENSIVE, FREE
from jtrain._src.targets.target import Habits

_ARITHMETIC = {"add", "add_any", "sub", "mul", "div", "square", "neg"}
# An operand is too small to matter beside an array of so many times its size.
_SMALL = 8
# Beyond so many kernels or sources, their number changes no decision.
_MANY = 6
# A kernel computes at most so many shared arrays in a row, where the arithmetic counts too.
_NESTED = 3


def fuse(steps: list[Step], returned: Collection[Array], habits: Habits) -> list[Step]:
    """Marks the arrays that are `stored`, and returns the kernels, in order, with their sources."""
    needed = {*returned, *_merge_scatters(steps)}
    called: set[Step] = set()
    if habits.calls_reductions:
        steps, called = _grow_reductions(steps)
        needed.update(a for step in called for a in step.inputs if a.maker not in called)
    fusible = [step for step in steps if step.role is Role.FUSIBLE]
    shared = _store_what_is_needed(fusible, needed, called, habits)
    _store_what_is_shared(fusible, shared, habits)
    if not habits.weighs_traffic:
        _store_what_is_expensive(fusible)
    for step in steps:
        step.sources = _sources(step)
    kernels = [step for step in steps if step.is_kernel]
    if habits.breadth_first:
        kernels = _by_depth(kernels)
    for time, step in enumerate(kernels):
        step.time = time
    return kernels


def _by_depth(kernels: list[Step]) -> list[Step]:
    """Runs each kernel as soon as its operands exist. A loop over pieces waits for the last."""
    depth: dict[Step | None, int] = {None: 0}
    last_loop = None
    waiting: dict[Array, Step] = {}
    for step in kernels:
        awaited = [waiting.get(array, array.maker) for array in step.sources]
        waiting.update(dict.fromkeys(step.delays, step))
        if step.name == "loop":
            awaited, last_loop = [*awaited, last_loop], step
        depth[step] = 1 + max((depth[maker] for maker in awaited), default=0)
    return sorted(kernels, key=depth.__getitem__)


def _merge_scatters(steps: list[Step]) -> list[Array]:
    """`x + scatter(zeros)`, as in the gradient of an index, is one scatter into a stored `x`."""
    sums = []
    for step in steps:
        if step.name == "scatter-add":
            zeros, adders = step.inputs[0].maker, step.outputs[0].readers
            if zeros and zeros.name in FREE and [adder.name for adder in adders] == ["add_any"]:
                step.role = Role.FUSIBLE
                sums += adders[0].outputs
    return sums


def _grow_reductions(steps: list[Step]) -> tuple[list[Step], set[Step]]:
    """A library's sum takes in the arithmetic that only it reads, but no broadcast.

    Returns the steps with those broadcasts among them, and the steps that the library runs.
    """
    backward, called = [], set[Step]()
    for step in reversed(steps):
        backward.append(step)
        readers = [reader for array in step.outputs for reader in array.readers]
        if step.name == "reduce_sum" and step.inputs[0].width == 1:
            called.add(step)
        elif step.name in _ARITHMETIC and readers and called.issuperset(readers):
            called.add(step)
            for index, array in enumerate(step.inputs):
                if 1 < array.slot.value.size < step.outputs[0].slot.value.size:
                    backward.append(_broadcast(step, index))
    return backward[::-1], called


def _broadcast(step: Step, index: int) -> Step:
    """Puts a step between an operand and its reader, to give it the shape of the result."""
    array = step.inputs[index]
    spread = Step("broadcast", Role.FUSIBLE, [array])
    spread.outputs = [Array(step.outputs[0].slot, spread, readers=[step])]
    array.readers[array.readers.index(step)], step.inputs[index] = spread, spread.outputs[0]
    return spread


def _store_what_is_needed(
    fusible: list[Step], needed: set[Array], called: set[Step], habits: Habits
) -> dict[Array, int]:
    """Stores what a reader cannot compute. Returns the arrays that several kernels could."""
    fused_into: dict[Step, set[Step]] = {}
    in_products: set[Step] = set()
    shared = {}
    for step in reversed(fusible):
        for array in step.outputs:
            roles = {Role.PRODUCT if r in in_products else r.role for r in array.readers}
            if array in needed:
                array.stored = True
            elif step in called or _sinks_into_loops(array):
                array.stored = False
            elif Role.PRODUCT in roles and Role.CLOSED not in roles:
                array.stored = not (habits.fuses_products and _is_simple(step))
                if not array.stored:
                    in_products.add(step)
            else:
                array.stored = Role.CLOSED in roles
            if array.stored:
                continue
            kernels = _kernels(array, fused_into)
            # One kernel, too, computes an array again for each place at which it reads it.
            copies = max(len(kernels), _places(array))
            if copies > 1 and step not in in_products and step not in called:
                shared[array] = copies
            else:
                fused_into.setdefault(step, set()).update(kernels)
    return shared


def _store_what_is_shared(fusible: list[Step], shared: dict[Array, int], habits: Habits) -> None:
    """Each of several kernels computes an array again, unless it would have too much to read."""
    hashing: set[Step | None] = set()
    nested: dict[Step | None, int] = {}  # The most shared arrays in a row that it computes.
    for step in fusible:
        step.sources = _sources(step)
        fused = [array.maker for array in step.inputs if not array.stored]
        before = max(map(nested.__getitem__, fused), default=0)
        nested[step] = before + any(map(shared.__contains__, step.outputs))
        if step.name == "random_bits" or not hashing.isdisjoint(fused):
            hashing.add(step)
        for array in filter(shared.__contains__, step.outputs):
            sizes, kernels = [source.nbytes for source in step.sources], shared[array]
            if len(sizes) > _MANY:
                array.stored = True
            elif habits.weighs_traffic:
                again, once = (kernels - 1) * sum(sizes), (kernels + 1) * array.nbytes
                array.stored = again > once or step in hashing or before >= _NESTED
            elif habits.emulates_narrow and is_narrow(array.slot):
                array.stored = array.width == 1  # Its conversions make any operation expensive.
            else:
                array.stored = sum(n for n in sizes if n * _SMALL > array.nbytes) > array.nbytes


def _store_what_is_expensive(fusible: list[Step]) -> None:
    fused_into: dict[Step, set[Step]] = {}
    for step in reversed(fusible):
        for array in step.outputs:
            kernels = _kernels(array, fused_into)
            array.stored |= step.name in EXPENSIVE and len(kernels) > 1
            if not array.stored:
                fused_into.setdefault(step, set()).update(kernels)


def _kernels(array: Array, fused_into: dict[Step, set[Step]]) -> set[Step]:
    """Returns the kernels that read an array, or `_MANY` of them."""
    found: set[Step] = set()
    for reader in array.readers:
        if len(found) < _MANY:
            found |= fused_into.get(reader) or {reader}
    return found


def _places(array: Array) -> int:
    """Returns at how many offsets an array is read, as by a stencil."""
    shifted = [step.name == "slice" for step in array.readers]
    return sum(shifted) + (not all(shifted))


def _sources(step: Step) -> dict[Array, None]:
    found: dict[Array, None] = {}
    for array in step.inputs:
        if array.maker and not array.stored:
            found |= array.maker.sources
        elif array.maker or array.slot.value.shape:
            found[array] = None
    return found


def _sinks_into_loops(array: Array) -> bool:
    """Says whether an array is one number, spread out for loops that read pieces of it."""
    step = array.maker
    if step is None or step.name not in FREE or any(a.slot.value.shape for a in step.inputs):
        return False
    return all(reader.name == "loop" for reader in array.readers)


def _is_simple(step: Step) -> bool:
    """Says whether a product would read no more bytes with this step inside it."""
    if step.name in EXPENSIVE or step.name in ("transpose", "dynamic_slice", "random_bits"):
        return False
    own = step.outputs[0].nbytes
    operands = (a.nbytes for a in step.inputs if not (a.maker and a.maker.name in FREE))
    return sum(nbytes for nbytes in operands if nbytes * _SMALL > own) <= own
