import re
from pathlib import Path

import nbformat
import pytest
import tiny
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def execute(notebook, folder):
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()


def has_picture(cell):
    return any("image/png" in output.get("data", {}) for output in cell.get("outputs", []))


def exercises(notebook):
    """The cells of each: the student's, the check, and the solution."""
    cells = notebook.cells
    return [cells[at : at + 3] for at, cell in enumerate(cells) if cell.source.endswith("# Your code here")]


def printed(cell):
    return "".join(output["text"] for output in cell.outputs if output.get("name") == "stdout")


@pytest.mark.full
@pytest.mark.real
@each_notebook
def test_notebook_runs_and_its_solutions_pass_their_checks(path, tmp_path):
    """On the real model, with the sizes in the notebook's first cell reduced."""
    notebook = nbformat.read(path, as_version=4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source += "\nSAMPLE, SUMS, PASSAGES = 10, 140, 40"
    for blank, _, solution in exercises(notebook):
        blank.source = re.search(r"```python\n(.*?)```", solution.source, flags=re.S)[1]
        blank.source += "# Your code here"
    execute(notebook, tmp_path)
    assert any(has_picture(cell) for cell in notebook.cells)
    assert [printed(check) for _, check, _ in exercises(notebook)] == ["Right.\n"] * 2


@pytest.mark.tl3
@pytest.mark.full
@pytest.mark.real
@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="needs TransformerLens 3.9")
def test_the_notebook_on_hooks_runs_as_far_as_its_hooked_transformer(tmp_path):
    notebook = nbformat.read(FOLDER / "6-your-hooks-and-data.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    last = next(index for index, cell in enumerate(cells) if "import HookedTransformer" in cell.source)
    notebook.cells = cells[: last + 1]
    execute(notebook, tmp_path)
    assert has_picture(notebook.cells[-1])


@each_notebook
def test_notebook_is_saved_with_small_outputs_and_open_exercises(path):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 1_200_000
    for _, check, solution in exercises(notebook):
        assert printed(check) == "Not done yet.\n"
        assert solution.source.startswith("<details>")
