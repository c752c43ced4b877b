"""What users run to examine their derivatives, retractions, manifolds and solutions.

Each takes what a solver would, and evaluates it in eager torch. None compiles. The tests give a
report, and covariance.py the uncertainty of a least-squares solution.
"""
