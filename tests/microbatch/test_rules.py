"""Each rule against the whole operation, along each axis that it can cut."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.control import Control
from jtrain._src.microbatch.cuts import Cut
from jtrain._src.microbatch.graph import Op, Value, flatten
from jtrain._src.microbatch.partition import Partition, Settings
from jtrain._src.microbatch.rules import RULES, factors
from jtrain._src.microbatch.rules.factor import Dim
from jtrain._src.microbatch.rules.without import REASONS
from jtrain._src.microbatch.run import Devices, run
from jtrain._src.microbatch.schedule import Scheduler
from tests.microbatch.operations import DIFFERENTIABLE, PLAIN
from tests.support import assert_close

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("x64")]


def traced(name):
    """Returns a case's graph, with its gradient's if it has one, and arguments for it."""
    fn, *shapes = (DIFFERENTIABLE | PLAIN)[name]
    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape) for shape in shapes]

    def with_gradient(*args):
        results, pull_back = jax.vjp(fn, *args)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return flatten(jax.make_jaxpr(with_gradient if name in DIFFERENTIABLE else fn)(*args)), args


def cuts_of(op, factor):
    """Yields the plain cut of a factor, and those with repeats outside and inside the rows."""
    dims = zip((*factor.inputs, *factor.outputs), op.inputs + op.outputs, strict=True)
    dim, value = next((dim, value) for dim, value in dims if isinstance(dim, Dim))
    rows = value.shape[dim.axis] // (dim.outer * dim.inner) + dim.before + dim.after
    yield Cut.along(0, rows)
    if rows % 2 == 0 and rows > 4:
        yield Cut.along(0, rows // 2, inner=2)
        yield Cut.along(0, rows // 2)._replace(outer=2)


def in_pieces(op, way, operands):
    """Runs one operation in one way. Three pieces divide few of the axes."""
    parts = Partition(Settings(0, (), 3, Control(), []))
    inputs = [parts.native(value) for value in op.inputs]
    for slot in parts.emit(op, way).outputs:
        parts.join(slot)
    program = parts.program(inputs, [parts.get(value, None) for value in op.outputs])
    schedule = Scheduler(program).schedule(np.inf)
    assert len(schedule.loops) == 1
    with jax.numpy_dtype_promotion("strict"):
        return run(schedule, 3, Devices(), *operands)


def signature(op):
    return op.name, str(op.inputs), str(op.params)


@pytest.mark.parametrize("name", DIFFERENTIABLE | PLAIN)
def test_each_way_to_cut_an_operation_gives_the_whole_result(name):
    graph, args = traced(name)

    @jax.jit
    def both(*args):
        env, got, want, seen = dict(zip(graph.inputs, args, strict=True)), {}, {}, set()
        for whole in graph.ops:
            operands = [env.get(value, value.constant) for value in whole.inputs]
            results = whole.replay(*operands)
            env.update(zip(whole.outputs, results, strict=True))
            if signature(whole) in seen:
                continue
            seen.add(signature(whole))
            op = Op(whole.eqn, [Value(value.aval) for value in whole.inputs], whole.origin)
            for factor in factors(op):
                for cut in cuts_of(op, factor):
                    if way := factor.way(op, cut):
                        label = f"{len(got)} {op} {way.inputs} {way.outputs}"
                        got[label], want[label] = in_pieces(op, way, operands), results
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, (got, want))

    got, want = jax.tree.map(np.nan_to_num, both(*args))
    assert got
    assert_close(got, want)


@pytest.fixture(scope="module")
def installed():
    """The primitives of JAX and jtrain, from a process in which no other library has made any."""
    code = (
        "import gc, jax.extend.core, jax.scipy.linalg, jtrain; kind = jax.extend.core.Primitive; "
        "print(*(x.name for x in gc.get_objects() if issubclass(type(x), kind)))"
    )
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_every_primitive_has_a_rule_or_a_reason_to_have_none(installed):
    assert sorted(installed - RULES.keys() - REASONS.keys()) == []
    assert not RULES.keys() & REASONS.keys()


def test_every_rule_has_a_case(installed):
    graphs = (traced(name)[0] for name in DIFFERENTIABLE | PLAIN)
    tested = {op.name for graph in graphs for op in graph.ops if factors(op)}
    on_meshes = "pvary psum psum_invariant pmax pmin ppermute sharding_constraint reshard"
    # JAX's public functions give these only on other platforms, or while they are lowered.
    hidden = """eq_to geqp3 geqrf layout_constraint philox2x32 philox4x32 random_gamma_grad relayout
        select_and_scatter stage threefry4x32"""
    hidden += " dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper"
    assert sorted(installed & RULES.keys() - tested - set(f"{on_meshes} {hidden}".split())) == []
