"""The records that describe work, and the devices that do it."""

import dataclasses
from typing import Any, NamedTuple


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
        computing = (cost.arithmetic - cost.narrow) / self.arithmetic + cost.narrow / self.narrow
        copying = cost.moved / self.moved + cost.sent / self.sent
        return computing + copying + cost.launches * self.launch + turns * self.turn


class Target(NamedTuple):
    """What a plan is made for.

    Attributes:
        platform: JAX's name for the back end, such as "cpu" or "cuda".
        rates: How fast each device is.
        devices: The devices to compile for. An export for another platform has none.
        certain: Whether the platform is the lowering's. Else it is a guess, which may decide the
            cost but not the result.
    """

    platform: str
    rates: Rates
    devices: tuple[Any, ...] = ()
    certain: bool = True
