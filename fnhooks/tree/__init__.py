"""Executing a tree of hooks."""
