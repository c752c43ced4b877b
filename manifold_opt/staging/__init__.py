"""Records a user's functions, verifies the recording, compiles the solve, and caches it.

A `Task` and one `Instance` of it go in (task.py), and an immutable `Plan` comes out (plan.py).
The driver calls `stage` (stage.py) before a run, and `verify_result` (verify.py) after it.
"""
