import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_REFUSED = re.compile(r'[<>:"\\|?*]|[. ](/|$)|(^|/)(con|prn|aux|nul|com\d|lpt\d)([./]|$)', re.IGNORECASE)


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs git and a clone")
def test_windows_can_check_out_every_file_without_privileges():
    listing = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT)
    names = set(listing.decode().strip("\0").split("\0"))
    assert not [name for name in names if (ROOT / name).is_symlink() or _REFUSED.search(name)]
    assert len({name.lower() for name in names}) == len(names)
    # A path has 260 characters, and pip clones into a temporary folder that takes about 100.
    assert not [name for name in names if len(name) > 150]
