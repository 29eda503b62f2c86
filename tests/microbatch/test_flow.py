"""The flow that is kept up to date, against SciPy's, which is solved anew each time."""

import numpy as np
import pytest
from scipy.sparse import csgraph, csr_array

from jtrain._src.microbatch.flow import Flow

SIZE, WIDE = 40, 10**6


def reached(successors, widths, drains, sources):
    capacities = np.zeros((SIZE + 2, SIZE + 2), np.int32)
    for vertex, others in enumerate(successors):
        capacities[vertex, others] = widths[vertex]
    capacities[SIZE, list(sources)], capacities[:SIZE, SIZE + 1] = WIDE, drains
    flow = csgraph.maximum_flow(csr_array(capacities), SIZE, SIZE + 1).flow.toarray()
    found = csgraph.breadth_first_order(csr_array(capacities > flow), SIZE)[0]
    return set(found.tolist()) - sources - {SIZE}


@pytest.mark.parametrize("seed", range(10))
def test_the_cut_is_the_least_after_any_changes(seed):
    rng = np.random.default_rng(seed)
    successors = [[w for w in range(max(v - 6, 0), v) if rng.random() < 0.4] for v in range(SIZE)]
    widths, drains = rng.integers(0, 12, SIZE), rng.integers(0, 9, SIZE) * (np.arange(SIZE) % 2)
    flow, sources = Flow(successors, widths.tolist(), drains.tolist()), frozenset()
    for _ in range(40):
        sources ^= {2 * int(number) for number in rng.integers(0, SIZE // 2, 2)}
        if rng.random() < 0.3:
            flow.widen([vertex := int(rng.integers(SIZE))])
            widths[vertex] = WIDE
        assert flow.reached(sources) == reached(successors, widths, drains, sources)
