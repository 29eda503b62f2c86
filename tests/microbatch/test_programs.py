"""Seeded random programs give the same results in pieces as whole."""

import jax
import pytest

import jtrain as jt
from jtrain._src.microbatch import plan, search
from tests.microbatch.programs import FAMILIES, WITH_EDGE_CASES, program
from tests.support import assert_close, mesh_of

pytestmark = [pytest.mark.every_jax, pytest.mark.filterwarnings("ignore:microbatch saves little")]


@pytest.mark.parametrize("seed", range(45))
def test_a_random_program(seed, x64, monkeypatch):
    if seed % 3:  # These arrays are so small that most operations would stay whole.
        monkeypatch.setattr(search, "_SMALL", (0, 0))
    fn, args = program(seed, families=FAMILIES if seed < 30 else WITH_EDGE_CASES)
    mesh = mesh_of(2 + seed % 2) if seed % 5 == 0 else None
    cut = jt.microbatch(fn, micro_batches=[2, 3, 5, 16][seed % 4], mesh=mesh)
    assert_close(cut(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("seed", range(100, 112))
def test_a_random_program_in_the_least_memory(seed, x64, monkeypatch):
    """XLA's count is not asked, since for arrays this small it favours running whole."""
    monkeypatch.setattr(plan, "within", lambda tree, _, count, __: tree.leanest(count, 1)[0])
    fn, args = program(seed, families=WITH_EDGE_CASES if seed % 2 else FAMILIES)
    mesh = mesh_of(2) if seed % 5 == 0 else None
    cut = jt.microbatch(fn, memory=1, micro_batches=[None, None, 2][seed % 3], mesh=mesh)
    assert_close(cut(*args), jax.jit(fn)(*args))
