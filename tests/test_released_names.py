"""Nothing in released_names.txt is gone or has changed, though anything may be added."""

import ast
import functools
import inspect
import re
from inspect import Parameter
from pathlib import Path

import pytest

import manifold_opt as mo
import manifold_opt.pymanopt
import manifold_opt.solvers

from .support import pickled

TEXT = Path(__file__).with_name("released_names.txt").read_text(encoding="utf-8")
ENTRIES = [" ".join(entry.split()) for entry in re.findall(r"^[^#\s].*(?:\n +.*)*", TEXT, re.M)]
SOLVERS = [entry[8:].partition("(")[0] for entry in ENTRIES if entry.startswith("solvers.")]
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


@functools.cache
def instances():
    """From public calls, since some classes are not exported, and attributes need an instance."""
    result, explanation = pickled.constrained(), pickled.explanation()
    return [
        *(result, result.history, result.evaluations, result.multipliers),
        *(explanation, explanation.callbacks[0], explanation.blockers[0]),
        *(pickled.OTHERS[name]() for name in ("check_result", "manifold_report", "criterion")),
        *(getattr(mo.pymanopt, name)() for name in mo.pymanopt.__all__),
        *pickled.manifolds(),
        pickled.pymanopt_result(),
        mo.compile(mo.lbfgs, mo.Sphere(2), lambda x: x[0], backend="eager"),
        mo.cache_info(),
    ]


def exported(name):
    module, _, last = f"mo.{name}".rpartition(".")
    module = functools.reduce(getattr, module.split(".")[1:], mo)
    assert last in module.__all__
    return getattr(module, last)


def class_named(name):
    if not name.startswith("<"):
        return exported(name)
    bases = (kind for value in instances() for kind in type(value).__mro__)
    return next(kind for kind in bases if f"<{kind.__name__}>" == name)


def things_named(name):
    if name == "<solver>":
        return [exported(solver) for solver in SOLVERS]
    owner, colons, member = name.partition("::")
    if not colons:
        return [class_named(name)]
    kind = class_named(owner)
    owners = [kind] if kind is mo.Status else [x for x in instances() if isinstance(x, kind)]
    assert owners
    return [getattr(owner, member) for owner in owners]


def parameters_in(text):
    """With each default as the text that the list has for it."""
    (definition,) = (module := ast.parse(f"def released{text}: pass")).body
    for defaults in (definition.args.defaults, definition.args.kw_defaults):
        defaults[:] = [node and ast.Constant(ast.unparse(node)) for node in defaults]
    exec(compile(ast.fix_missing_locations(module), "list", "exec"), namespace := {})
    return list(inspect.signature(namespace["released"]).parameters.values())


def as_text(default):
    return default.__name__ if inspect.isfunction(default) else repr(default)


def breaks(text, function):
    """Each way in which a call of the released form would now fail, or mean something else."""
    released, now = parameters_in(text), inspect.signature(function).parameters
    if [p.kind for p in now.values()] == list(VARIADIC):
        return  # It hands them all on, as the methods of Power do.
    positional = [p.name for p in now.values() if p.kind in POSITIONAL]
    for place, old in enumerate(released):
        new = now.get(old.name)
        if old.kind in VARIADIC:
            if old.kind not in [p.kind for p in now.values()]:
                yield f"{old} is gone"
            elif old.kind is Parameter.VAR_POSITIONAL and len(positional) != place:
                yield f"{old} has moved"
        elif new is None or new.kind in VARIADIC:
            yield f"{old.name} is gone"
        elif new.kind not in (old.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{old.name} is now {new.kind.description}"
        elif old.kind in POSITIONAL and positional.index(old.name) != place:
            yield f"{old.name} has moved"
        elif old.default is not old.empty and as_text(new.default) != old.default:
            yield f"{old.name} has another default"
    for name in now.keys() - {old.name for old in released}:
        if now[name].default is Parameter.empty and now[name].kind not in VARIADIC:
            yield f"{name} is new and has no default"


def name_in(entry):
    return re.match(r"[^ (]+", entry)[0]


@pytest.mark.parametrize("entry", [e for e in ENTRIES if name_in(e) != "backend"], ids=name_in)
def test_released_name_is_kept(entry):
    rest = entry.removeprefix(name_in(entry))
    verb, *words = rest.split() or [""]
    for thing in things_named(name_in(entry)):
        if verb.startswith("("):
            assert not list(breaks(rest, thing)), thing
        elif verb == "=":
            assert thing == int(*words)
        elif verb == "is":
            assert issubclass(thing, eval(*words, vars(mo).copy()))
        elif verb == "needs":
            assert thing.__abstractmethods__ <= set(words)
        elif verb == "unpacks":
            assert thing._fields == tuple(words)
        elif verb == "has":
            assert all(things_named(f"{name_in(entry)}::{word}") for word in words)
        else:
            assert not verb


def test_solvers_are_exported_twice():
    assert all(exported(name) is exported(f"solvers.{name}") for name in SOLVERS)


def test_released_back_ends_are_kept():
    (entry,) = (entry for entry in ENTRIES if name_in(entry) == "backend")
    with pytest.raises(ValueError, match="backend must be") as refusal:
        pickled.single(backend="none")
    assert set(entry.split()[2:]) <= set(re.findall(r"\w+", str(refusal.value)))


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, c=2, *more, d=3: 0, None),
        (lambda a, *, c=2: 0, "b is gone"),
        (lambda a, b=1, **c: 0, "c is gone"),
        (lambda a, *, b=1, c=2: 0, "b is now keyword-only"),
        (lambda a, /, b=1, *, c=2: 0, "a is now positional-only"),
        (lambda a, d=0, b=1, *, c=2: 0, "b has moved"),
        (lambda a, b=1, *, c=3: 0, "c has another default"),
        (lambda a, b, *, c=2: 0, "b has another default"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and has no default"),
    ],
)
def test_a_break_is_found_and_an_addition_is_none(function, fault):
    assert next(breaks("(a, b=1, *, c=2)", function), None) == fault
