"""Which code made a result."""

from functools import cache
from pathlib import Path

import histo_platform
from histo_platform.store.files import hash_files


@cache
def code_version() -> str:
    """The release and a hash of its source, which tells checkouts between releases apart."""
    sources = sorted(Path(histo_platform.__file__).parent.rglob("*.py"))
    return f"{histo_platform.__version__}+{hash_files(sources)[:12]}"
