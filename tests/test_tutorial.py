"""The tutorial is run in a real kernel, outside the checkout, and what its prose says must come true."""

import json
import os
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

ROOT = Path(__file__).parent.parent
TUTORIAL = ROOT / "docs/tutorial.ipynb"

FIGURES = """
import json

figures = {name: globals()[name] for name in ("digital", "noisy", "retrained", "cosine")}
figures |= {name: globals()[name].tolist() for name in ("on_standard", "before", "after", "control")}
figures |= {"ranking": ranking.to_dict(), "diagnosis": diagnosis.to_dict(), "cost": cost.to_dict()}
figures["sums"] = {name: values.abs().mean().item() for name, values in sums.items()}
figures["still_clipped"] = ann.analysis.diagnose(net, None, images).layers[1].clipped
print(json.dumps(figures | {"energies": list(energy.values()), "worst": worst}))
"""


def outputs(cells, kind):
    return [output.data[kind] for cell in cells for output in cell.get("outputs", ()) if kind in output.get("data", ())]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The tutorial's cells, its figures, and the cells that draw graphs once more, without Graphviz."""
    notebook, folder = nbformat.read(TUTORIAL, 4), tmp_path_factory.mktemp("tutorial")
    own = len(notebook.cells)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    drawings = [source for source in code if re.search(r"analysis\.(draw|report)\(", source)]
    notebook.cells += map(new_code_cell, [FIGURES, "import os; os.environ['PATH'] = ''", *drawings])
    # With no folders to search, the kernel is this Python, whatever else the machine has installed.
    kernels = AsyncKernelManager(ip="127.0.0.1", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    environment |= {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder)}
    NotebookClient(notebook, kernels, timeout=120).execute(cwd=str(folder), env=environment, cleanup_kc=True)
    figures = json.loads("".join(output.text for output in notebook.cells[own].outputs))
    return notebook.cells[:own], figures, notebook.cells[own + 2 :]


def every(chips):
    return [value for ages in chips for value in ages]


def test_the_chip_hurts_and_less_so_with_age(run):
    _, found, _ = run
    assert found["digital"] > 0.95
    assert max(every(found["before"])) < min(every(found["on_standard"]))
    assert all(new < 0.65 and new < old for new, *_, old in found["before"])


def test_the_layer_that_the_prose_names_is_the_bad_one(run):
    cells, found, _ = run
    assert any("Most of the loss of accuracy is due to `fc2`" in cell.source for cell in cells)
    worst, *others = found["ranking"]["layers"]
    assert worst["layer"] == found["diagnosis"]["weakest"] == max(found["sums"], key=found["sums"].get) == "fc2"
    assert worst["cost"] > sum(row["cost"] for row in others)
    assert found["diagnosis"]["layers"][1]["clipped"] > 0.5


def test_training_for_the_chip_recovers_and_more_digital_training_does_not(run):
    _, found, _ = run
    assert min(every(found["after"])) > found["digital"] - 0.04 and found["still_clipped"] > 0.2
    assert all(new < found["digital"] - 0.15 for new, *_ in found["control"])


def test_the_edits_act_and_training_gets_through_them(run):
    _, found, _ = run
    assert 0.5 < found["cosine"] < 0.99
    assert found["noisy"] + 0.03 < found["retrained"]


def test_the_converters_take_most_energy_and_fewer_bits_save_some(run):
    _, found, _ = run
    parts = found["cost"]["components"]
    assert parts["DAC"] + parts["ADC"] > found["cost"]["energy"] / 2
    assert found["energies"] == sorted(set(found["energies"]), reverse=True)
    assert found["worst"]["4"] < 0.85 < found["worst"]["8"] - 0.04 < found["worst"]["6"]


def test_pictures_and_tables_appear_and_nothing_goes_to_standard_error(run):
    cells, _, _ = run
    assert len(outputs(cells, "image/png")) == 4
    assert [("<table" in html, "<iframe" in html) for html in outputs(cells, "text/html")] == [
        *[(True, False)] * 5,
        (False, True),
    ]
    assert [out.text for cell in cells for out in cell.get("outputs", ()) if out.get("name") == "stderr"] == []


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_the_graphs_show_the_edits_and_the_chip(run):
    forward, backward, inside = outputs(run[0], "image/svg+xml")
    assert "GaussianNoise" in forward and "sign_feedback" in backward and "ADC" in inside


def test_without_graphviz_a_note_takes_the_place_of_each_graph(run):
    _, _, (*graphs, page) = run
    assert ["Install Graphviz" in text for text in outputs(graphs, "text/plain")] == [True] * 3
    assert "Install Graphviz" in outputs([page], "text/html")[0]


def test_the_stored_notebook_is_one_clean_run_and_its_links_lead_somewhere():
    notebook, text = nbformat.read(TUTORIAL, 4), TUTORIAL.read_text(encoding="utf-8")
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and len(outputs(notebook.cells, "image/svg+xml")) == 3
    assert len(text) < 700_000 and not re.search(r'"stderr"|"traceback"|site-packages|ipykernel_|/(tmp|home)/', text)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert prose.startswith("# ") and "\n# " not in prose
    assert [link for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose) if not (ROOT / "docs" / link).exists()] == []
