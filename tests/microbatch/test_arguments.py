"""What `microbatch` accepts, what it refuses, and what its plan says."""

import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtrain as jt
from tests.microbatch.models import normal
from tests.support import assert_close, mesh_of

pytestmark = pytest.mark.every_jax


def loss(w, x):
    hidden = jnp.tanh(x @ w)
    return jnp.mean(jnp.sin(hidden - hidden.mean(0, keepdims=True)) ** 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"micro_batches": 0}, ValueError, "micro_batches"),
        ({"micro_batches": 2.5}, TypeError, "micro_batches"),
        ({"micro_batches": True}, TypeError, "micro_batches"),
        ({"memory": "2GB"}, TypeError, "number of bytes"),
        ({"memory": -1}, ValueError, "positive number of bytes"),
        ({"memory": float("nan")}, ValueError, "positive number of bytes"),
        ({"memory": 64}, ValueError, r"The least that would is memory=\d+"),
        ({"micro_batches": 2, "in_axes": (0,)}, ValueError, "Give one for each"),
        ({"micro_batches": 2, "in_axes": (None, 2)}, ValueError, r"axis 2 of args\[1\].*\(50, 3\)"),
        ({"micro_batches": 2, "in_axes": (None, "rows")}, TypeError, "ints and None"),
        ({"micro_batches": 2, "in_axes": (None, None)}, ValueError, "no axis to cut"),
        ({"micro_batches": 2, "in_axes": (None, {"x": 0})}, ValueError, "prefix"),
        ({"micro_batches": 2, "data_axes": "data"}, ValueError, "Pass mesh"),
        ({"micro_batches": 2, "mesh": "data"}, TypeError, "Mesh"),
        ({"micro_batches": 2, "mesh": mesh_of(2), "data_axes": "x"}, ValueError, "among the mesh"),
    ],
)
def test_a_bad_option_names_the_fix(options, error, message):
    with pytest.raises(error, match=message):
        jt.microbatch(loss, **options)(normal(3, 40), normal(50, 3))


def test_scalars_keywords_and_static_leaves_pass_through(x64):
    def fn(model, batch, *, scale, name):
        y = jax.vmap(model)(batch["x"]) * batch["temperature"] * scale
        return {name: y.var(0), "rows": len(y), "model": model, "nothing": None}

    model = eqx.nn.MLP(3, 2, 64, 1, key=jax.random.key(0))
    args = model, {"x": np.asarray(normal(50, 3)), "temperature": jnp.float32(2), "id": "a"}
    got, want = (f(*args, scale=3.0, name="var") for f in (jt.microbatch(fn, micro_batches=4), fn))
    assert_close(got.pop("var"), want.pop("var"))
    assert eqx.tree_equal(got, want)


@pytest.mark.parametrize(("rows", "count"), [(0, 4), (1, 4), (3, 8), (50, 1), (50, 50), (50, 49)])
def test_any_count_goes_with_any_size(rows, count, x64):
    def fn(w, x):
        return jnp.tanh(x @ w).sum(1), jnp.sin(x @ w).sum(0)

    args = normal(3, 40), normal(rows, 3)
    assert_close(jt.microbatch(fn, micro_batches=count)(*args), fn(*args))


def test_it_is_traced_once_for_each_signature():
    chex.clear_trace_counter()
    cut = jt.microbatch(jax.grad(chex.assert_max_traces(loss, n=1)), micro_batches=4)
    first, second = (cut(normal(3, 40) * scale, normal(50, 3)) for scale in (1, 2))
    assert not np.allclose(first, second)


def test_the_plan_needs_shapes_alone_and_reads_as_a_tree():
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((8, 512), (2**20, 8))]
    plan = jt.microbatch(loss, micro_batches=64).plan(*shapes)
    assert (plan.micro_batches, plan.passes, plan.uncut) == (64, 2, ())
    assert 1 < plan.work < 2
    assert 2**31 / 64 <= plan.memory <= plan.whole_memory / 16
    head, first, totals, second, _ = str(plan).splitlines()
    assert head.startswith("64 micro-batches, 2 passes")
    assert re.match(r"├─ 64 pieces along axis 0: .*test_arguments.py:\d+", first)
    assert re.match(r"│  └─ adds up float32\[512\]", totals) and second.startswith("└─ 64 pieces")


def test_the_plan_names_what_runs_whole():
    def fn(w, x):
        return jnp.cumsum((x @ w).ravel()).max()

    with pytest.warns(UserWarning, match="cumsum"):
        plan = jt.microbatch(fn, micro_batches=8).plan(normal(3, 40), normal(50, 3))
    assert re.match(r"cumsum of float32\[2000\] at .*test_arguments.py:\d+", plan.uncut[0])
    assert plan.uncut[0] in str(plan)
