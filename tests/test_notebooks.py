"""The notebooks run, and their own assertions hold their claims."""

import nbclient
import nbformat
import pytest

from tests.support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_pictures_and_draws_them_again(path):
    def pictures(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert all(output.output_type != "error" for output in outputs)
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    assert pictures(nbclient.execute(notebook, cwd=ROOT)) == stored >= 2
