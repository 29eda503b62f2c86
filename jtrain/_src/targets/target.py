"""The records that describe work, and the devices that do it."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias

# An equation of a jaxpr, whose operands and results are arrays.
Equation: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class Cost:
    """What some operations ask of one device.

    Attributes:
        arithmetic: The multiplications and additions of products, and their like.
        narrow: Those of them whose operands have at most 16 bits.
        moved: The bytes that go to or come from the device's memory.
        sent: The bytes that go to other devices.
        launches: The kernels that are started.
    """

    arithmetic: float = 0
    narrow: float = 0
    moved: float = 0
    sent: float = 0
    launches: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.arithmetic + other.arithmetic,
            self.narrow + other.narrow,
            self.moved + other.moved,
            self.sent + other.sent,
            self.launches + other.launches,
        )

    def part(self, share: float) -> "Cost":
        """Returns the cost on a share of the rows, which starts as many kernels."""
        scaled = (share * x for x in (self.arithmetic, self.narrow, self.moved, self.sent))
        return Cost(*scaled, launches=self.launches)  # type: ignore[misc]

    def repeated(self, times: float) -> "Cost":
        return dataclasses.replace(self.part(times), launches=self.launches * times)


class Rates(NamedTuple):
    """How fast a device is.

    Attributes:
        arithmetic: Operations a second, in products of float32.
        narrow: The same for 16-bit floats.
        moved: Bytes a second, to or from its memory.
        sent: Bytes a second, to other devices.
        launch: Seconds to start a kernel.
        turn: Seconds for a turn of a loop, beside those of its kernels.
        fewest_rows: Pieces with fewer rows keep it less busy than the rates suggest.
    """

    arithmetic: float
    narrow: float
    moved: float
    sent: float
    launch: float
    turn: float
    fewest_rows: int = 1

    def seconds(self, cost: Cost, turns: int = 0) -> float:
        starting = cost.launches * self.launch + turns * self.turn
        return self.operations(cost) / self.arithmetic + starting

    def operations(self, cost: Cost) -> float:
        """Returns the arithmetic in float32 that would take as long, once it has started."""
        others = cost.narrow / self.narrow + cost.moved / self.moved + cost.sent / self.sent
        return cost.arithmetic - cost.narrow + others * self.arithmetic


class Habits(NamedTuple):
    """How a back end of XLA turns operations into kernels and buffers.

    Attributes:
        transposed: Lists which of a product's operands and result are copied into another layout.
        scratch: Gives the bytes that a kernel needs beside those of its operands and results.
        widens: Says whether a kernel reads and writes float32 in the place of 16-bit floats.
        widens_loops: All of such an array is widened before a loop reads or writes a slice of it.
        emulates_narrow: Each elementwise operation on 16-bit floats converts them to and fro.
        fuses_reductions: A reduction computes its operand, and does not read it from a buffer.
        calls_reductions: Sums are left to a library, along with the arithmetic that feeds them.
        fuses_products: A matrix product does so for the simplest operations.
        weighs_traffic: A value that several kernels read is computed in each if that moves fewer
            bytes. Otherwise, that happens if it is cheap and has one large operand.
        breadth_first: A kernel runs as soon as its operands exist.
        loops_random_bits: Random bits are made by a loop, which fuses with nothing.
        folds_reversals: A convolution reads a reversed kernel as it lies.
        shares_host_memory: The device has no memory but the host's.
    """

    transposed: Callable[[Equation], Collection[int]]
    scratch: Callable[[Equation, list[float]], float]
    widens: Callable[[Equation], bool] = lambda eqn: False
    emulates_narrow: bool = False
    widens_loops: bool = False
    fuses_reductions: bool = False
    calls_reductions: bool = False
    fuses_products: bool = False
    weighs_traffic: bool = False
    breadth_first: bool = False
    loops_random_bits: bool = False
    folds_reversals: bool = False
    shares_host_memory: bool = False


class Target(NamedTuple):
    """What a plan is made for.

    Attributes:
        platform: JAX's name for the back end, such as "cpu" or "cuda".
        rates: How fast each device is.
        habits: How its compiler uses memory.
        devices: The devices to compile for. An export for another platform has none.
        certain: Whether the platform is the lowering's. Else it is a guess, which may decide the
            cost but not the result.
    """

    platform: str
    rates: Rates
    habits: Habits
    devices: tuple[Any, ...] = ()
    certain: bool = True
