"""The package, its peers and raw SQL behind one interface.

A peer's module is imported where the peer is not installed as well, so it imports the peer inside its methods.
"""
