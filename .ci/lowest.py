"""Prints the dependencies, with those of the extras that are named, at their lowest versions.

Their own extras are left out: CuPy's is gigabytes of libraries that only a GPU would use.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = [each for name in sys.argv[1:] for each in project["optional-dependencies"][name]]
for requirement in dict.fromkeys(project["dependencies"] + extras):
    print(re.sub(r"\[.*\]", "", requirement).replace(">=", "=="))
