"""Networks whose compile time decides, each written as its author would write it.

`NETWORKS[name]()` builds one at full size, and keywords change its sizes.
"""

from collections.abc import Callable
from functools import partial

from . import deep_graph, deeponet, leapfrog, scattering, swish_net
from .base import Network

NETWORKS: dict[str, Callable[..., Network]] = {
    "swish-net": swish_net.build,
    "leapfrog-loop": partial(leapfrog.build, scan=False, steps=100),
    "leapfrog-scan": partial(leapfrog.build, scan=True, steps=1000),
    "deeponet-looped": partial(deeponet.build, looped=True),
    "deeponet-broadcast": partial(deeponet.build, looped=False),
    "scattering-looped": partial(scattering.build, looped=True, experiments=4),
    "scattering-batched": partial(scattering.build, looped=False, experiments=200),
    "deep-graph-recursive": partial(deep_graph.build, recursive=True, depth=100),
    "deep-graph-topological": partial(deep_graph.build, recursive=False, depth=2000),
}
