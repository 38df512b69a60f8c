"""Run notebooks and save their outputs, without the warnings and timings that belong to one machine."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

PROGRESS_BAR = "application/vnd.jupyter.widget-view+json"

for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False).execute()
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        cell.metadata = {}
        if cell.cell_type == "code":
            cell.outputs = [
                output
                for output in cell.outputs
                if output.get("name") != "stderr" and PROGRESS_BAR not in output.get("data", {})
            ]
    nbformat.write(notebook, path)
    print(f"Wrote {path}")
