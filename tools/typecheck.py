"""Runs mypy on the package as it is installed, with `vendors/` and `benchmark/` inside it."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "flag_gems")
        shutil.copytree(ROOT / "src/flag_gems", package)
        for mounted in ("vendors", "benchmark"):
            shutil.copytree(ROOT / mounted, package / mounted, dirs_exist_ok=True)
        for file in package.rglob("*.py"):
            # Device code is not Python. Without its only annotations, mypy passes over it.
            file.write_text(re.sub(r": [tg]l\.constexpr\b", "", file.read_text()))
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
        tools = [str(file) for file in (ROOT / "tools").rglob("*.py")]
        return subprocess.run([sys.executable, "-m", "mypy", *options, "flag_gems", *tools], cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main())
