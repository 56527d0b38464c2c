"""Importing any of these imports CuTeDSL."""
