"""Sphinx's settings for `make docs`.

The source folder is the root of the repository. So README.md is the home page as it stands, and a relative link means
the same on the site as on a code host.
"""

import sys
from pathlib import Path

import analognn

sys.path.insert(0, str(Path(__file__).parent))

project = "analognn"
release = analognn.__version__

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinx_external_toc",
    "reference_pages",
]

include_patterns = ["README.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build", "data", "runs", "**/.ipynb_checkpoints"]  # not even searched
external_toc_path = "docs/site/navigation.yml"

myst_heading_anchors = 6  # the anchors that a code host gives
nb_execution_mode = "off"  # the tutorial is committed with its outputs
smartquotes_action = "D"  # dashes only, since a quoted word is often a Python string

default_role = "literal"  # `x` is code in a docstring, as it is in Markdown
autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False  # an overriding method is described once, in the base class
autodoc_preserve_defaults = True
autodoc_type_aliases = {name: name for name in ("Selector", "LossFunction", "Config", "Tensors")}  # not spelled out
napoleon_numpy_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
maximum_signature_line_length = 100
python_display_short_literal_types = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"analognn {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"  # copy an example without its prompts and its output
