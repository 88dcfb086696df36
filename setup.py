"""Packaging. The metadata is in pyproject.toml; this file says what is shipped."""

import setuptools

setuptools.setup(
  # The presets stay at the top of the repository and are installed inside the package.
  packages=[*setuptools.find_packages(include=["arl_jax*"]), "arl_jax.presets"],
  package_dir={"arl_jax": "arl_jax", "arl_jax.presets": "configs"},
  package_data={
    "arl_jax": ["py.typed"],
    "arl_jax.presets": ["*.yaml"],
    "arl_jax.run.report": ["*.html", "*.css", "*.js"],
    "arl_jax.suite.miniwob": ["*.html", "*.js"],
  },
)
