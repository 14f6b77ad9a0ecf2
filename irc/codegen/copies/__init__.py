"""This package implements a data movement as a view of its source, or as the fewest copies.

`moves.py` turns an index map into loops through memory. If the loops keep each 16-byte atom whole,
`atoms.py` copies the atoms. If elements change lanes within atoms, `lanes.py` multiplies by a
matrix of zeros and ones.
"""
