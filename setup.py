"""Maps the top-level code folders into the `untaught` namespace; the rest is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = ("data_pipeline", "core", "plugins", "launch")

setup(
    package_dir={f"untaught.{folder}": folder for folder in FOLDERS},
    packages=[f"untaught.{name}" for name in find_packages(include=[f"{f}*" for f in FOLDERS])],
    package_data={
        f"untaught.{folder}": ["py.typed", "recipes/*.yaml", "template/*.txt", "*.html"] for folder in FOLDERS
    },
)
