"""`Needs`: what a method declares that it uses. That decides what is recorded and tested."""

import enum


class Needs(enum.Flag):
    COST = 0
    GRADIENT = enum.auto()
    HESSIAN = enum.auto()
    RESIDUALS = enum.auto()  # the cost gives a vector r, and stands for ½‖r‖²
    CONSTRAINTS = enum.auto()
    NOISE = enum.auto()  # it takes costs that are random, and steps that go uphill
    SEED = enum.auto()  # it draws random numbers, from `Problem.seed`
    OWN_TEST = enum.auto()  # it tests for convergence itself
    SPARSITY = enum.auto()  # it takes a solver of linear_solvers.py, if the residuals suit one
    PENALTY = enum.auto()  # its steps also lower a penalty, so a small gradient ends nothing
    CURVATURE = enum.auto()  # it leaves saddles, so the outer loop examines the Hessian at the end
    NONSMOOTH = enum.auto()  # its cost and gradient include `penalty=`, whose weights it is given
