"""Records torch code, turns it into a program, and runs that. It knows no manifold or solver.

recorder -> tape -> translate (with rules) -> program -> passes -> a back end
"""
