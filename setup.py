"""Finds the packages. devices/ is installed as qtorch.devices, and setup.cfg has the rest."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["qtorch*"], exclude=["qtorch.devices*"]),
        *[f"qtorch.{name}" for name in find_packages(include=["devices*"])],
    ]
)
