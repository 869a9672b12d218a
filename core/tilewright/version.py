"""The version of this release, which `tilewright.__version__` also gives."""

__version__ = "0.1.0"
