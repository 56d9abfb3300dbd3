"""Bytes, files and folders."""
