"""Flash attention, for dense and sparse masks alike.

A program *owns* a tile of queries and *visits* their keys, a step at a time. For the gradients of keys and values it
owns keys and visits queries. A *sweep* says which rows a tile visits: see `Route` in plans.py.
"""
