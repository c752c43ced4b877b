"""Plays tapes into a program: each ATen op by its rule, and each repeated segment only once."""
