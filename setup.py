"""What pyproject.toml cannot say: the folder mapping and the optional launcher."""

from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

# These stay top-level in the repository and install below `attnkit`.
MAPPED = ("backends", "csrc", "policies")


def packages(folder: str) -> list[str]:
    found = [path.parent.parts for path in Path(folder).rglob("__init__.py")]
    if folder == "attnkit":
        return [".".join(parts) for parts in found if not set(parts[1:2]) & set(MAPPED)]
    return [".".join(("attnkit", *parts)) for parts in found]


setup(
    packages=[name for folder in ("attnkit", *MAPPED) for name in packages(folder)],
    package_dir={"attnkit": "attnkit"} | {f"attnkit.{folder}": folder for folder in MAPPED},
    package_data={
        "attnkit": ["py.typed"],
        "attnkit.bench": ["*.yaml"],
        "attnkit.csrc": ["**/*.h", "**/*.cuh", "**/*.cu", "**/*.hip", "**/*.cpp"],
        "attnkit.policies": ["*.yaml", "*.csv"],
    },
    ext_modules=[
        Pybind11Extension(
            "attnkit._launcher", ["csrc/launcher/launcher.cpp"], cxx_std=17, optional=True
        )
    ],
)
