"""The contraction plan of an exact MPS simulation: a program's tensor network, and its cost.

The plan applies each gate's matrix product operator (mpo.py) to the matrix product state |0...0>
(exact_state.py), contracts the readouts (readouts.py), and keeps only the nodes that an output
depends on. A node is a tensor of the network: a leaf, which is linear in the real parameters, or a
step, which contracts two earlier nodes. A readout is an array to compute from the final state, and
a row is one sample of the batch. Site tensors A_k are complex, of shape (left bond, 2, right bond)
without the batch. If the wire at site k has the bit s_k, the amplitude is the matrix product
A_0[s_0] ... A_n-1[s_n-1]. network.py defines the nodes, and simulator.py describes the method.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise

from qtorch.devices import ir
from qtorch.devices.contraction.network import (
    Contraction,
    ContractionNode,
    Leaf,
    LeafNode,
    NodeRef,
    OutputMap,
    TensorNetwork,
    batch_steps,
)
from qtorch.devices.ladders import find_conjugations
from qtorch.devices.mps.bipartitions import read_at_bonds
from qtorch.devices.mps.exact_state import ZERO, ExactMPS
from qtorch.devices.mps.mpo import MPOBuilder, pair_weights
from qtorch.devices.mps.readouts import ReadoutBuilder, ReadoutNodes


class ContractionPlan:
    """The nodes to evaluate for a program.

    Attributes:
        program: the program, with each bipartition that a bond serves as BondEnvironments.
        sites: each wire's position in the MPS.
        tensors: the final state's node at each site, of shape (left, 2, right).
        bond_dimension: the final state's largest bond dimension.
        leaves, steps: the leaves and the contractions that are needed, by id in ascending order.
        multiplications: the complex multiplications that the steps take for one row.
    """

    def __init__(
        self,
        program: ir.Program,
        network: TensorNetwork,
        sites: Sequence[int],
        *states: Sequence[NodeRef],
    ) -> None:
        """`states` has the site tensors at each of the program's `moments`."""
        tensors = states[-1]
        self.program, self.network, self.sites, self.tensors = program, network, sites, tensors
        self.bond_dimension = max(tensor.shape[2] for tensor in tensors)
        outputs_state = program.shots is not None or ir.NativeState in program.readout_kinds
        reads: dict[int, ReadoutNodes] = {}
        for state, indices in () if outputs_state else zip(states, program.moments, strict=True):
            readouts = ReadoutBuilder(network, state, sites)
            reads |= {index: readouts.add(program.readouts[index]) for index in indices}
        self._reads = [reads[index] for index in range(len(reads))]
        self.results = [node for nodes, _ in self._reads for node in nodes]
        """The nodes that the outputs read.
        They are the site tensors if the program has shots, or returns the MPS (NativeState)."""
        if outputs_state:
            self.results = [tensor.node_id for tensor in tensors]
        needed = set(self.results)
        for node_id in reversed(range(len(network.nodes))):
            if node_id in needed and isinstance(step := network.nodes[node_id], ContractionNode):
                needed.update(step[1:])
        self.leaves = {n: u for n in sorted(needed) if isinstance(u := network.nodes[n], LeafNode)}
        self.steps = {
            n: s for n in sorted(needed) if isinstance(s := network.nodes[n], ContractionNode)
        }
        self.size = sum(network.sizes[node_id] for node_id in needed) + network.parameters.size
        """The complex entries of the needed nodes, plus the real parameters, for one row."""
        self.multiplications = sum(step.contraction.multiplications for step in self.steps.values())

    @classmethod
    def of(
        cls, program: ir.Program, sites: Sequence[int], max_multiplications: float = math.inf
    ) -> ContractionPlan:
        """Return the plan of a whole program, or raise NetworkTooLarge."""
        network = TensorNetwork(program.input_sizes, max_multiplications)
        state = ExactMPS(network, [network.leaf(ZERO)] * program.n_wires)
        operations, mpos, done = program.operations, MPOBuilder(sites, network.parameters), 0
        states: list[list[NodeRef]] = []

        def run(part: Sequence[ir.Operation]) -> None:
            for operation in part:
                if isinstance(operation, ir.Snapshot):
                    states.append(state.sites())
                else:
                    state.run(operation, mpos)

        for ladder in find_conjugations(operations):
            if (whole := mpos.as_one(operations, ladder)) is not None:
                run(operations[done : ladder.places.start])
                state.apply(whole)
                done = ladder.places.stop
        run(operations[done:])
        states.append(state.sites())
        bonds = [[tensor.shape[0] for tensor in tensors] for tensors in states]
        return cls(read_at_bonds(program, sites, *bonds), network, sites, *states)

    @classmethod
    def of_readouts(
        cls, program: ir.Program, sites: Sequence[int], bonds: Sequence[int]
    ) -> ContractionPlan:
        """Return the plan of the readouts alone, on an MPS that is given as one more input.

        That input has the site tensors one after another, each as (bonds[i], 2, bonds[i + 1], 2)
        with real and imaginary parts last.
        """
        shapes = [(left, 2, right) for left, right in pairwise(bonds)]
        leaves = {s: Leaf(s, partial(pair_weights, math.prod(s)), False) for s in shapes}
        network = TensorNetwork([*program.input_sizes, 2 * sum(map(math.prod, shapes))])
        tensors, offset = [], network.parameters.offsets[-2]
        for shape in shapes:
            tensors.append(network.leaf(leaves[shape], offset))
            offset += 2 * math.prod(shape)
        return cls(program, network, sites, tensors)

    @cached_property
    def output_maps(self) -> list[OutputMap]:
        """For each readout, the sparse linear map from the `results` to its real outputs."""
        return [make() for _, make in self._reads]

    @cached_property
    def batches(self) -> list[tuple[Contraction, list[int]]]:
        return batch_steps(self)
