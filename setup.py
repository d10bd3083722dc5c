"""Ships configs/ in the wheel as densevit.configs. All other metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

config_folders = find_namespace_packages("configs", exclude=["*__pycache__"])

setup(
    packages=[
        *find_packages(include=["densevit", "densevit.*"]),
        "densevit.configs",
        *(f"densevit.configs.{folder}" for folder in config_folders),
    ],
    package_data={
        "densevit": ["py.typed"],
        "densevit.checkpoints": ["*.yaml"],
        "densevit.evaluation": ["*.jinja"],
    },
    package_dir={"densevit": "densevit", "densevit.configs": "configs"},
)
