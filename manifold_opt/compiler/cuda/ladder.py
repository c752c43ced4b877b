"""The best way to run a program on its device that builds and gives the right first step."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ir.program import Node, Program, Value
from ..runtime.interface import Hindrance, Run, StepDown, Summary, TorchCall
from ..runtime.replay import Replay
from ..runtime.residency import audit, needs_host
from ..trace.tape import COLLECTIVE
from .card import Card
from .conditional import NoConditionalNodes
from .executable import DeviceProgram
from .launches import ConditionalGraphs, HostLoops, MaskedGraphs
from .memory import Memory


class _WrongFirstStep(Exception):
    pass


class Ladder:
    """From the top: one graph, fused or not; masked graphs; replay.

    Without `graphs` it is the inductor back end, whose only lower rung is replay.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Tensor], *, graphs: bool, fuse: bool
    ) -> None:
        self.program, self._replay = program, Replay(program)
        self._graphs, self._conditional, self._fuse = graphs, graphs, fuse
        self._blockers = audit(program)
        self._on_host = needs_host(program)
        self._rung: DeviceProgram | None = None
        self._on_replay = self._trusted = False
        self.step_downs: list[StepDown] = []
        # To split the graph at each sum over ranks is no fault of the cost's.
        if graphs and (faults := [why for why in self._blockers.values() if why.op != COLLECTIVE]):
            self._note_blockers(faults)
        self._settle(inputs)

    @property
    def name(self) -> str:
        if self._on_replay or not self._graphs:
            return "replay" if self._on_replay else "inductor"
        if not self._conditional:
            return "cuda_graph_masked"
        return "cuda_graph_split" if self._blockers else "cuda_graph"

    @property
    def was_compiled(self) -> bool:
        return self._rung is not None

    @property
    def held_bytes(self) -> int:
        return self._rung.buffer_bytes if self._rung else 0

    def start(self, inputs: Sequence[Tensor]) -> Run:
        if not self._trusted:
            self._settle(inputs)
        return (self._rung or self._replay).start(inputs)

    def summary(self) -> Summary:
        if self._rung is None:
            return self._replay.summary()._replace(blockers=list(self._blockers.values()))
        calls: list[TorchCall] = [
            call for call in self._replay.summary().torch_calls if call.node in self._on_host
        ]
        blockers = list(self._blockers.values())
        return Summary(calls, len(self._rung.fused), self._rung.buffer_bytes, blockers=blockers)

    def _settle(self, inputs: Sequence[Tensor]) -> None:
        while not self._on_replay:
            try:
                with torch.inference_mode(False):
                    self._rung = self._rung or self._build(self._on_host, fuse=self._fuse)
                    self._trusted = self._check_first_step(self._rung, inputs)
                return
            except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
                return  # the cost's own failure, which the solve will raise
            except Exception as error:  # drivers and compilers raise all kinds
                self._rung = None
                self._step_down(error, inputs)
        self._trusted = True

    def _build(self, on_host: set[Node], *, fuse: bool) -> DeviceProgram:
        device, kind = self.program.device, ConditionalGraphs if self._conditional else MaskedGraphs

        def graphs(memory: Memory, halt: Value) -> HostLoops:
            return kind(memory, halt, Card(device))

        return DeviceProgram(
            self.program, on_host, graphs if self._graphs else HostLoops, fuse=fuse
        )

    def _check_first_step(self, rung: DeviceProgram, inputs: Sequence[Tensor]) -> bool:
        """Whether there was a step to compare with torch's. Raises if they differ."""
        found = _first_step(rung.start(inputs))
        if any(
            node.effect and node.outputs and node.op == "call" for node in self.program.body.walk()
        ):
            return True  # neither random numbers nor other ranks would repeat themselves
        expected = _first_step(self._replay.start(inputs))
        # Roundoff grows along an inner loop, while a fault in a graph is gross.
        tolerance = torch.finfo(expected.dtype).eps ** 0.25
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
        shared = min(len(found), len(expected))
        if len(found) != len(expected) or not torch.allclose(
            found[:shared], expected[:shared], rtol=0, atol=tolerance * scale, equal_nan=True
        ):
            raise _WrongFirstStep(f"its first step gave {found.tolist()}, not {expected.tolist()}")
        return len(expected) > 1

    def _step_down(self, error: Exception, inputs: Sequence[Tensor]) -> None:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        if isinstance(error, NoConditionalNodes) or (
            isinstance(error, _WrongFirstStep) and self._conditional and not self._fuse
        ):
            self._conditional = False
            self._note(
                f"Loops cannot run inside a CUDA graph: {cause}.",
                "the host launches plain graphs of masked steps",
            )
            return
        with contextlib.suppress(RuntimeError):  # then the rungs below must do
            may_be_one_op = self._graphs and not isinstance(error, _WrongFirstStep)
            if may_be_one_op and self._find_culprits(inputs):
                return
        if self._graphs and self._fuse:
            self._fuse = False
            self._note(f"Fusion failed: {cause}. Leave out fuse=True.", "the graph holds plain ops")
        else:
            self._on_replay = True
            what = "A CUDA graph" if self._graphs else "Inductor's code"
            self._note(
                f"{what} cannot be used: {cause}. Pass backend='replay' to ask for none.",
                "the solve runs on the replay back end",
            )

    def _find_culprits(self, inputs: Sequence[Tensor]) -> bool:
        """Capture each of torch's own ops alone, and move those that fail out of the graph."""
        suspects = [
            node
            for node in self.program.body.walk()
            if node.op in ("call", "sparse_matmul") and not (node.effect or node in self._on_host)
        ]
        apart = self._build(self._on_host | set(suspects), fuse=False)
        culprits = {}
        with apart.on_device(), torch.inference_mode(False):
            memory = apart.warm_memory(inputs)
            for node in suspects:
                try:
                    # A failed capture may leave its stream and its pool unusable.
                    Card(self.program.device).capture(
                        functools.partial(memory.run, apart.work_of(node))
                    )
                except RuntimeError as error:
                    reason = f"cannot be captured ({str(error).strip().splitlines()[0]})"
                    culprits[node] = Hindrance(node.name, reason, "Use other ops.", node.site)
        self._on_host |= culprits.keys()
        in_loop = set(self.program.main_loop.blocks[0].walk())
        if blockers := {node: why for node, why in culprits.items() if node in in_loop}:
            self._blockers |= blockers
            self._note_blockers(list(blockers.values()))
        return bool(culprits)

    def _note_blockers(self, blockers: list[Hindrance]) -> None:
        cause = "Some ops cannot stay in a CUDA graph."
        consequence = "the host runs them, and drives the loops that hold them"
        self.step_downs.append(StepDown(cause, consequence, blockers))

    def _note(self, cause: str, consequence: str) -> None:
        self.step_downs.append(StepDown(cause, consequence))


def _first_step(run: Run) -> Tensor:
    try:
        return run.advance(1)
    finally:
        run.close()
