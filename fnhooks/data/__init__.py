"""Taking batches from the user's data, and finding the same batch again after a resume.

Read `positions`, `cursor`, `feed` and `seeking` first, in that order. The other modules serve them.
"""
