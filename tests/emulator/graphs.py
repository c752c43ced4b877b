"""Graphs as chains of nodes, and the handles that name them. Captures and driver.py build them."""

import itertools
import weakref

from .state import RuleBroken, card, require

BODY_MAY_HOLD = {"KERNEL", "EMPTY", "GRAPH", "MEMSET", "MEMCPY", "CONDITIONAL"}
CHILD_MAY_NOT_HOLD = {"MEM_ALLOC", "MEM_FREE", "CONDITIONAL"}

_handles = itertools.count(2**40, 16)  # they need all 64 bits
_objects = weakref.WeakValueDictionary()


def new_handle(thing):
    """It is valid for as long as something else keeps `thing`."""
    handle = next(_handles)
    _objects[handle] = thing
    return handle


def look_up(handle, kind):
    thing = _objects.get(int(handle))
    if not isinstance(thing, kind):
        raise RuleBroken(f"{int(handle):#x} is not the handle of a live {kind.__name__}")
    return thing


class Node:
    def __init__(self, kind, run, inner=None):
        self.kind, self.run, self.inner = kind, run, inner
        self.handle = new_handle(self)


class Graph:
    def __init__(self, nodes=(), is_body=False):
        self.nodes, self.is_body = list(nodes), is_body
        self.conditions = []
        self.handle = new_handle(self)

    def add(self, kind, run, dependencies=None, inner=None):
        """A node of a capture gives no `dependencies`, and follows the last."""
        if dependencies is not None:
            last = [node.handle for node in self.nodes[-1:]]
            require([int(node) for node in dependencies] == last, "nodes could run out of order")
        self.nodes.append(Node(kind, run, inner))
        return self.nodes[-1]

    def all_nodes(self):
        for node in self.nodes:
            yield node
            if node.inner:
                yield from node.inner.all_nodes()

    def kinds(self):
        return {node.kind for node in self.all_nodes()}

    def copy(self):
        copy = Graph(self.nodes)
        copy.conditions = list(self.conditions)
        return copy

    def run(self):
        counts = card.nodes
        for node in self.nodes:
            counts[node.kind] += 1
            node.run()


class Condition:
    """What a conditional node reads. A kernel must set it before each reading."""

    def __init__(self, graph, default):
        self.graph_handle, self.default = graph.handle, default
        self.value, self.is_used = None, False
        self.handle = new_handle(self)
        graph.conditions.append(self)

    def read(self):
        value, self.value = self.value, None
        require(value is not None, "a condition is undefined unless a kernel has just set it")
        return value


class Executable:
    def __init__(self, graph):
        self._graph = graph.copy()
        bodies = [node.inner for node in graph.all_nodes() if node.kind == "CONDITIONAL"]
        for body in bodies:
            require(body.kinds() <= BODY_MAY_HOLD, "a body holds a forbidden node")
        self._conditions = [each for part in (graph, *bodies) for each in part.conditions]
        require(all(each.is_used for each in self._conditions), "a handle serves no node")

    def run(self):
        for condition in self._conditions:
            condition.value = condition.default
        self._graph.run()


def add_kernel(graph, kernel, dependencies=None):
    def run():
        for handle, value in kernel():
            look_up(handle, Condition).value = value

    return graph.add("KERNEL", run, dependencies)


def add_conditional(graph, condition, is_loop, dependencies):
    require(
        condition.graph_handle == graph.handle and not condition.is_used,
        "a handle serves one node of its graph",
    )
    condition.is_used = True
    body, is_inner = Graph(is_body=True), graph.is_body

    def run():
        while condition.read() and not (card.skips_loops and is_inner):
            body.run()
            if not is_loop:
                break

    return graph.add("CONDITIONAL", run, dependencies, body)
