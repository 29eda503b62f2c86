"""The memory of operations that JAX or XLA writes out as many others, on the CPU and on a GPU."""

from jtrain._src.targets.target import Equation

# These loop until every element is done. On the CPU they hold so many arrays like their result.
_COPIES = {"random_gamma": 36, "random_gamma_grad": 30, "random_poisson": 20}


def expanded_bytes(eqn: Equation, sizes: list[float], loops: float = 1) -> float:
    """Returns the bytes beside operands and results. Fused `loops` hold part of the copies."""
    name = eqn.primitive.name
    if name == "ragged_dot_general":  # Each group gets a masked copy of all rows.
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        summed = numbers.lhs_ragged_dimensions[0] in numbers.dot_dimension_numbers[0][0]
        return eqn.invars[2].aval.shape[-1] * sum(sizes[: 1 + summed])
    if name == "pallas_call" and eqn.params["interpret"]:  # A loop carries all of its arrays.
        return sum(sizes[: len(eqn.invars)])
    return _COPIES[name] * loops * sizes[-1] if name in _COPIES else 0
