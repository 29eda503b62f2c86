"""The layout, and the examples in the manual."""

import ast
import inspect
import re
import runpy

import pytest

import jtrain as jt
from jtrain._src.core.extras import need
from jtrain.integrations import equinox, linen, nnx
from tests.support import ROOT

LAYERS = [
    "core",
    "cpu",
    "targets",
    "microbatch",
    "autocast",
    "trails",
    "sparse",
    "stats",
    "nn",
    "optim",
    "data",
    "train",
    "evaluation",
    "checkpoint",
    "plot",
    "integrations",
    "__init__",
    "demo",
    "__main__",
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(parts):
    return next((part for part in parts[1:] if part != "_src"), "__init__")


def test_imports_point_up_the_layout_and_the_demo_uses_public_names():
    for path in (ROOT / "jtrain").rglob("*.py"):
        own = layer_of(path.relative_to(ROOT).with_suffix("").parts)
        for name in imports(path):
            if name.split(".")[0] == "jtrain":
                layer = layer_of(name.split("."))
                assert LAYERS.index(layer) <= LAYERS.index(own), path
                assert own != "demo" or layer in ("__init__", "demo"), path


def test_one_module_imports_the_unstable_parts_of_jax():
    for path in (ROOT / "jtrain").rglob("*.py"):
        names = list(imports(path))
        assert not any(name.startswith("jax._src") for name in names), path
        unstable = any(name.startswith(("jax.extend", "jax.interpreters")) for name in names)
        assert unstable == (path.name == "extend.py"), path


def hidden_channels(source):
    """Yields the lines that change an object's class or attributes, or test an error's text."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        swaps = isinstance(node, ast.Attribute) and node.attr == "__class__"
        sets = isinstance(node, ast.Name) and node.id == "setattr"
        if swaps or sets or isinstance(node, ast.Global):
            yield node.lineno
    for handler in (n for n in ast.walk(tree) if isinstance(n, ast.ExceptHandler) and n.name):
        texts = {f"str({handler.name})", f"repr({handler.name})"}
        for node in ast.walk(handler):
            if isinstance(node, ast.Assign) and ast.unparse(node.value) in texts:
                texts.update(map(ast.unparse, node.targets))
        for test in (n.test for n in ast.walk(handler) if isinstance(n, ast.If | ast.IfExp)):
            if texts & {ast.unparse(n) for n in ast.walk(test) if isinstance(n, ast.expr)}:
                yield test.lineno


def test_data_travels_in_arguments_and_results():
    branch = "try: f()\nexcept E as e:\n text = str(e)\n if 'a' in text.lower(): g()"
    for sample in ("x.__class__ = A", "setattr(x, 'a', 1)", branch):
        assert list(hidden_channels(sample)), sample
    for path in (ROOT / "jtrain").rglob("*.py"):
        assert list(hidden_channels(path.read_text())) == [], path


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(ModuleNotFoundError, match=re.escape('pip install ".[plot]"')):
        need("a_module_that_is_absent", "plot")


def test_every_public_function_is_documented_in_full():
    public = {f"jtrain.{name}": getattr(jt, name) for name in jt.__all__}
    public = {name: x for name, x in public.items() if not inspect.ismodule(x)}
    for module in (jt.checkpoint, jt.plot, equinox, linen, nnx):
        public |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    listed = re.findall(r"::: (\S+)", (ROOT / "docs" / "reference.md").read_text())
    assert sorted(listed) == sorted(public)
    for function in filter(inspect.isfunction, [*public.values(), jt.DistributedDataset.batches]):
        signature = inspect.signature(function)
        wanted = [f"{name}: " for name in signature.parameters if name != "self"] + ["Examples:"]
        wanted += ["Returns:"] * (signature.return_annotation is not None)
        assert [part for part in wanted if part not in function.__doc__] == [], function


def test_the_list_of_names_is_complete():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jt.__all__ if f"`{name}" not in text] == []


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    """Each page's examples make one script, whose own assertions hold its claims."""
    monkeypatch.chdir(tmp_path)
    script = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(script, str(page), "exec"), {"__name__": "__main__"})


def test_the_bag_of_words_example_learns():
    accuracy, guessing = runpy.run_path(str(ROOT / "examples" / "bag_of_words.py"))["main"]()
    assert accuracy > 0.7 > 2 * guessing
