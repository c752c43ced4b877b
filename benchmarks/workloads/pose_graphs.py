"""Pose graphs: the SLAM benchmarks that come with SE-Sync (Rosen et al., 2019)."""

from examples.g2o import PoseGraph, read_g2o
from examples.pose_graph import cost

from .base import Workload, data_file

# Each passes the dual certificate of global optimality.
MINIMA = {
    "smallGrid3D": 1025.39806,
    "CSAIL": 31.7037159,
    "intel": 52.3482273,
    "sphere2500": 1687.00582,
}


def pose_graph(graph: str = "CSAIL", seed: int = 0) -> Workload:
    """A graph named in MINIMA, in which nothing is random. Raises MissingData without its file."""
    return pose_graph_of(read_g2o(data_file(f"g2o/{graph}.g2o")), MINIMA[graph], graph)


def pose_graph_of(graph: PoseGraph, minimum: float, label: str) -> Workload:
    from examples.chordal import chordal_start  # Here, since no other workload needs SciPy.

    return Workload(
        name="pose-graph",
        label=f"pose-graph {label}",
        manifold="SpecialEuclideanGroup",
        sizes=(graph.dimension,),
        copies=graph.poses,
        cost=cost,
        args=tuple(graph),
        starts=(chordal_start(graph),),
        # It settles each cost to 1e-8. Without a preconditioner, more digits take twice as long.
        tolerance=1e-2,
        optimum=minimum,
        slack=1e-6 * minimum,
    )
