"""Prints the build requirements, which a build without isolation must install by itself."""

import tomllib

with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["build-system"]["requires"], sep="\n")
