"""Copying byte for byte: one checkpoint in any format, a SavedModel, or whole folders."""
