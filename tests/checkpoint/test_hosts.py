"""Two real processes on 127.0.0.1, which disagree in every way and never hang."""

import json
import re

import pytest

from tests.support import free_address, running

EXPECTED = {
    "nothing yet": "FileNotFoundError: .*no checkpoint",
    "first": r"\['1', '2'\]",
    "array": r"ValueError: tree\['n'\] differs between process 0",
    "number": r"ValueError: tree\['epoch'\] differs",
    "leaves": r"ValueError: tree\['extra'\] differs.*absent",
    "step": r"ValueError: step differs between process 0 \(9\) and process 1 \(10\)",
    "settings": "ValueError: settings differs",
    "like": r"ValueError: like\['n'\] differs",
    "restored step": "ValueError: step differs",
    "directories": "OSError: .*same directory",
    "full disk": "OSError: .*File too large",
    "old listing": r"\[None, True\]",
    "damage": r"\['2', '4'\]",
    "last": "True",
    "score": "ValueError: score differs",
    "scored": r"\['4', '5'\]",
    "best": "True",
}


@pytest.mark.every_jax
def test_processes_that_disagree_get_the_same_answer(tmp_path):
    address = free_address()
    with running(*(["-m", "tests.checkpoint.host", address, i, tmp_path] for i in (0, 1))) as hosts:
        outputs = [host.communicate(timeout=200) for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    for out, _ in outputs:
        outcomes = json.loads(out.splitlines()[-1])
        for name, pattern in EXPECTED.items():
            assert re.match(pattern, str(outcomes[name])), (name, outcomes[name])
