"""Makes the stand-in answer for the Poplar SDK in every Python that has this folder on PYTHONPATH."""

from poplar_standin import importer

importer.install()
