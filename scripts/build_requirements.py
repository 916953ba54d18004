"""Prints the build requirements, which a build without isolation must install by itself."""

import tomli

with open("pyproject.toml", "rb") as file:
    print(*tomli.load(file)["build-system"]["requires"], sep="\n")
