"""Maps `vendors/` and `benchmark/` into the package. All other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

MOUNTED = {"flag_gems.vendors": "vendors", "flag_gems.benchmark": "benchmark"}

packages = find_packages("src")
for package, folder in MOUNTED.items():
    packages += [package, *(f"{package}.{name}" for name in find_packages(folder))]

setup(
    packages=packages,
    package_dir={"flag_gems": "src/flag_gems", **MOUNTED},
    package_data={"": ["*.yaml", "*.cpp", "*.h", "py.typed"]},
)
