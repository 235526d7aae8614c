"""The `vllm` command, and `stateline-as-vllm`, which adds it."""

import shutil
import sys
import sysconfig
from argparse import ArgumentParser
from importlib.metadata import entry_points
from pathlib import Path

from stateline_as_vllm import has_real_vllm

_SCRIPT = """\
#!{python}
from stateline_as_vllm.command import vllm

if __name__ == "__main__":
    vllm()
"""


def add_command() -> None:
    """Add a `vllm` command that runs Stateline, unless there is a real one."""
    parser = ArgumentParser(description=add_command.__doc__)
    scripts = sysconfig.get_path("scripts")
    parser.add_argument("folder", nargs="?", default=scripts, help=f"where to put it ({scripts})")
    script, text = Path(parser.parse_args().folder, "vllm"), _SCRIPT.format(python=sys.executable)
    if has_real_vllm():
        sys.exit("vLLM is installed here, so nothing was added.")
    try:
        if script.is_file() and script.read_bytes() == text.encode():
            return
        if other := shutil.which("vllm"):
            sys.exit(f"{other} would be hidden or overwritten, so nothing was added.")
        with script.open("x") as file:
            file.write(text)
        script.chmod(0o755)
    except OSError as error:
        sys.exit(f"Can't add {script}: {error.strerror}.")
    print(f"Added {script}. Delete it when you uninstall this package.", file=sys.stderr)


def vllm() -> None:
    """Run Stateline's command, or vLLM's own if that has since been installed."""
    for real in entry_points(group="console_scripts", name="vllm"):
        sys.exit(real.load()())
    if has_real_vllm():
        sys.exit(f"vLLM can be imported here, so this command stands aside. Delete {sys.argv[0]}.")
    from stateline.cli import main

    main()
