"""The report's sections by name, found without importing them, so that `--help` needs no JAX."""

import re
from pathlib import Path

_STUB = Path(__file__).with_name("__init__.pyi").read_text("utf-8")
SECTION_NAMES = list(dict.fromkeys(re.findall(r"^from \._(\w+) import", _STUB, re.MULTILINE)))
