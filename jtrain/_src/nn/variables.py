"""The variables of a flax NNX model as plain trees, with a `BatchNormState` for each batch norm.

flax is imported in the functions that need it, which only those who hold such a model call.
"""

from typing import Any

from jtrain._src.core.tree import PyTree, is_key, named_leaves
from jtrain._src.nn.batchnorm import BatchNormState


class ScopedLayer:
    """An NNX layer that reads the variable `running`, if it has one, for its `mean` and `var`."""


def taken_apart(model: Any, *filters: Any) -> tuple[Any, ...]:
    """Returns the graph of a model, and the values that each filter selects."""
    from flax import nnx

    model = nnx.clone(model)
    nnx.pop(model, nnx.Intermediate)
    for layer in _scoped(model):
        statistics = BatchNormState(layer.mean.get_raw_value(), layer.var.get_raw_value())
        layer.running = nnx.BatchStat(statistics)
        del layer.mean, layer.var
    return nnx.graphdef(model), *values_of(model, *filters)


def put_together(graph: Any, *values: PyTree) -> Any:
    """Undoes `taken_apart`."""
    from flax import nnx

    model = nnx.merge(graph, *values, copy=True)
    for layer in _scoped(model):
        layer.mean, layer.var = map(nnx.BatchStat, layer.running.get_raw_value())
        del layer.running
    return model


def values_of(model: Any, *filters: Any) -> list[PyTree]:
    """Returns what the variables store. Their hooks run when the model reads them."""
    from flax import nnx

    def stored(leaf: Any) -> Any:
        return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf

    parts: Any = nnx.state(model, *filters)
    return [nnx.to_pure_dict(part, stored) for part in (parts if len(filters) > 1 else [parts])]


def within(new: PyTree, old: PyTree) -> PyTree:
    """Leaves out the variables that a call has added, as `sow` does."""
    return {key: within(new[key], old[key]) for key in old} if isinstance(old, dict) else new


def stream_counts(values: PyTree) -> dict[str, Any]:
    """Returns how often each random stream has been drawn from, by the names of those leaves."""
    leaves = dict(named_leaves(values, ""))
    keys = (name for name, leaf in leaves.items() if name.endswith("['key']") and is_key(leaf))
    counts = (name.removesuffix("['key']") + "['count']" for name in keys)
    return {name: leaves[name] for name in counts if name in leaves}


def _scoped(model: Any) -> list[Any]:
    from flax import nnx

    return [node for _, node in nnx.iter_graph(model) if isinstance(node, ScopedLayer)]
