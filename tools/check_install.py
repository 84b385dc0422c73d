"""Installs the library as users do, in a clean environment outside the checkout, and runs `flag-gems demo` there.

python tools/check_install.py              a wheel built from the sdist
python tools/check_install.py --git        the checkout's last commit, by its git URL
python tools/check_install.py --download   download the dependencies, instead of linking to those installed here
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import urllib.parse
import venv
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
EXTRA = "interpreter"  # without a GPU the demo needs it
MOUNTS = {"src/flag_gems/": "flag_gems/", "vendors/": "flag_gems/vendors/", "benchmark/": "flag_gems/benchmark/"}


def run(*command: str | Path, cwd: Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "GEMS_VENDOR")}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


def tracked_files() -> list[str]:
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]


def build_wheel(scratch: Path) -> Path:
    """From a copy of the tracked files, so that what earlier builds left in the checkout cannot hide a gap."""
    names = tracked_files()
    for name in names:
        (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, scratch / "source" / name)
    # This builds the sdist, and then the wheel from it.
    run(sys.executable, "-m", "build", "--quiet", "--outdir", "dist", "source", cwd=scratch)
    (wheel,) = (scratch / "dist").glob("*.whl")
    wanted = {to + name.removeprefix(at) for name in names for at, to in MOUNTS.items() if name.startswith(at)}
    if missing := sorted(wanted - set(zipfile.ZipFile(wheel).namelist())):
        sys.exit(f"{wheel.name} lacks {', '.join(missing)}")
    return wheel


def link_dependencies(site: Path) -> None:
    """Those that the library installed in `site` declares, and theirs. An undeclared import then fails."""
    waiting = [(each, {EXTRA}) for each in importlib.metadata.distributions(path=[str(site)])]
    seen = set()
    while waiting:
        distribution, extras = waiting.pop()
        for needed in map(Requirement, distribution.requires or ()):
            applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
            if not applies or (identity := (canonicalize_name(needed.name), *needed.extras)) in seen:
                continue
            seen.add(identity)
            found = importlib.metadata.distribution(needed.name)
            waiting.append((found, needed.extras))
            for top in {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(str(found.locate_file(top)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--git", action="store_true")
    parser.add_argument("--download", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="flag_gems_install_") as folder:
        scratch, target = Path(folder), Path(folder, "venv")
        url = f"git+file://localhost{urllib.parse.quote(str(ROOT))}" if arguments.git else build_wheel(scratch).as_uri()
        venv.create(target, symlinks=True)
        pip = (sys.executable, "-m", "pip", "--python", str(target / "bin/python"), "install", "--quiet")
        run(*pip, *(() if arguments.download else ("--no-deps",)), f"flag-gems[{EXTRA}] @ {url}", cwd=scratch)
        if not arguments.download:
            link_dependencies(Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(target)})))
        run(target / "bin/flag-gems", "demo", cwd=scratch)


if __name__ == "__main__":
    main()
