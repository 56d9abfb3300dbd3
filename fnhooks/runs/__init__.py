"""The record of a run, and the table that `python -m fnhooks` makes of many."""
