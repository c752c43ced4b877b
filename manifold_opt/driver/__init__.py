"""Takes a user's call to a `Result`: it is prepared, staged, run and reported, in that order.

entry.py has the public forms, and solve.py the one path that they all take. call.py, run.py and
report.py are its steps for a single problem. The other files each add one feature around them.
"""
