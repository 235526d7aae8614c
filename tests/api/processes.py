import subprocess
import sys
from pathlib import Path

import stateline


def run_python(*arguments) -> tuple[str, str]:
    """Return a fresh interpreter's stdout and stderr. It finds the package, installed or not."""
    source = Path(stateline.__file__).parents[1]
    run = subprocess.run([sys.executable, *arguments], cwd=source, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return run.stdout.decode(), run.stderr.decode()
