"""Lists the packages. pyproject.toml cannot both search for packages and give a folder another name."""

from setuptools import find_packages, setup

FOLDERS = {
    "ulpwatch": "ulpwatch",
    "ulpwatch.templates": "templates",
    "ulpwatch_server": "app/ulpwatch_server",
    "ulpwatch_server.examples": "examples",
    "ulpwatch_server.migrations": "migrations",
    "ulpwatch_worker": "workers/ulpwatch_worker",
}
inner = [f"{name}.{each}" for name, folder in FOLDERS.items() for each in find_packages(folder)]
setup(package_dir=FOLDERS, packages=[*FOLDERS, *inner])
