"""The release. It stands in the source, as a copy in an app bundle has no package metadata."""

__version__ = "0.2.0"
