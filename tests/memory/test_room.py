"""Work asks `Room` for memory. Few files know that there is such a thing as a limit."""

import re
from pathlib import Path

import zoo


def test_few_files_name_the_limit_or_its_budget():
    package = Path(zoo.__file__).parent
    files = [path for path in package.rglob("*.py") if re.search("max.memory|Budget", path.read_text())]
    assert 0 < len(files) <= 8, files
