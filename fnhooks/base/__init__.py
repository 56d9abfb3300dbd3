"""Small helpers for the whole package. They import nothing from outside this folder."""
