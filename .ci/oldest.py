"""Prints the lowest version that pyproject.toml allows of each package that users install, as constraints for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["remote"] + extras["dask"] + extras["search"]:
    print(re.sub(r"\[.*\]", "", requirement).replace(">=", "=="))
