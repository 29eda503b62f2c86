"""What earlier releases stored."""

import json

import numpy as np
import pytest

import jtrain as jt
from jtrain.checkpoint import restore
from tests.checkpoint import format_2
from tests.support import ROOT, assert_close, mesh_of

STORED = ROOT / "tests" / "stored"
pytestmark = pytest.mark.every_jax


@pytest.mark.parametrize("devices", [None, 2])
def test_a_checkpoint_of_format_2_opens_whole(devices):
    mesh = devices and mesh_of(devices)
    like = format_2.fresh(mesh)
    state = restore(STORED / "checkpoint-2", like, settings=format_2.SETTINGS)
    recorded, found = json.loads((STORED / "checkpoint-2.json").read_text()), format_2.record(state)
    assert {path: found[path] for path in recorded} == recorded
    assert state.params["wide"].sharding == like.params["wide"].sharding
    with pytest.raises(ValueError, match="seed 5, not 6"):
        restore(STORED / "checkpoint-2", like, settings={"seed": 6})

    # The third step closes a window, in which the mean row is 1. Adam moves by its rate each time.
    state = format_2.train(state, [2], mesh)
    want = {
        "table": np.array([[-0.875], [-0.75], [-0.5]]),
        "half": np.array([0.5, -3]),
        "wide": np.arange(8).reshape(2, 4) - 0.75,
    }
    assert_close(jt.settle(state.params, state.opt_state)[0], want, 1e-6)
