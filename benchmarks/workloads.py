"""The circuits and sizes that the benchmark times, in a form that every simulator can build."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Gate = tuple[str, tuple[int, ...], Any]
"""A name, wires, and an angle or None."""


@dataclass(frozen=True)
class Workload:
    """ry(x[i]) on each wire, `depth` layers, and <Z> of each wire.

    A training step is the forward pass and the gradient of sum(outputs * c) by x and w. A `hessian`
    workload has no x, and asks for the whole Hessian of sum(outputs) by w.
    """

    qubits: int
    depth: int
    batch: int
    ansatz: str = "chain"
    hessian: bool = False
    device: str = "cpu"
    noise: float = 0.0
    """The strength of depolarizing noise after each gate, on each of its wires."""
    noisy_gate: str | None = None
    """The only gate that noise follows, if it does not follow all."""

    @property
    def weights_per_layer(self) -> int:
        return {"reupload": 3 * self.qubits, "qaoa": 2}.get(self.ansatz, 2 * self.qubits)

    def state_bytes(self, dtype: str) -> int:
        return 2 * np.dtype(dtype).itemsize << self.qubits

    def values(self, dtype: str) -> tuple[np.ndarray, ...]:
        """Return x, w and c."""
        random, rows = np.random.default_rng(0), (self.batch, self.qubits)
        shapes = rows, (self.depth, self.weights_per_layer), rows
        return tuple(random.uniform(-np.pi, np.pi, shape).astype(dtype) for shape in shapes)

    def opening(self, x: Any) -> Iterator[Gate]:
        if not self.hessian:
            yield from (("ry", (wire,), x[..., wire]) for wire in range(self.qubits))

    def layer(self, x: Any, w: Any, index: int = 0) -> Iterator[Gate]:
        """Only the `scrambled` ansatz depends on the layer's index."""
        n, wires = self.qubits, range(self.qubits)
        if self.ansatz == "qaoa":  # on a 3-regular graph: a ring and its diameters
            edges = [(i, (i + 1) % n) for i in wires] + [(i, i + n // 2) for i in range(n // 2)]
            yield from (("rzz", edge, w[0]) for edge in edges)
            yield from (("rx", (wire,), w[1]) for wire in wires)
            return
        axes = ("rz", "ry", "rz") if self.ansatz == "reupload" else ("ry", "rz")
        for wire in wires:
            if self.ansatz == "reupload":
                yield "rx", (wire,), x[..., wire]
            yield from ((name, (wire,), w[len(axes) * wire + i]) for i, name in enumerate(axes))
        reach = {"long-range": n // 2 - 1, "scrambled": index + 1}.get(self.ansatz, 1)
        for wire in range(n - 1 if self.ansatz == "chain" else n):
            yield "cx", (wire, (wire + reach) % n), None

    def gates(self, x: Any, w: Any) -> Iterator[Gate]:
        yield from self.opening(x)
        for index in range(self.depth):
            yield from self.layer(x, w[index], index)


@dataclass(frozen=True)
class Sampled:
    """The layered circuit, with a channel on both wires of each cx, on `count` trajectories.

    A step is <Z> of each wire and, if it is trained, the gradient of their sum.
    """

    qubits: int
    depth: int
    count: int
    channel: str = "depolarizing"
    strength: float = 0.01
    is_trained: bool = False
    device: str = "cpu"

    @property
    def layered(self) -> Workload:
        return Workload(self.qubits, self.depth, 1)


@dataclass(frozen=True)
class Hosted:
    """The layered circuit as a PennyLane program, with JAX or Autograd in the place of torch.

    Under `jax.jit`, the batch is a "broadcast" or a "vmap". Under Autograd, a step is the whole
    "jacobian" by w, or the gradient of a circuit whose structure is "changing" at each call.
    """

    layered: Workload
    kind: str
    device: str = "cpu"


@dataclass(frozen=True)
class Changing:
    """A new circuit of random rx, ry, rz and cx at each step, with a fixed sum of ZZ and X."""

    qubits: int
    gates: int
    device: str = "cpu"


@dataclass(frozen=True)
class Everyday:
    """A layer with shots, with several sets of weights, or of great depth. See everyday.py."""

    kind: str
    qubits: int
    depth: int
    batch: int
    shots: int | None = None
    filters: int = 1
    device: str = "cpu"


@dataclass(frozen=True)
class Matrices:
    """Layers of random 4x4 unitaries, on neighbours in a brick pattern or on random pairs.

    If they are trained, a step is the sum of each wire's <Z> and its gradient by their entries.
    Otherwise it is the final state.
    """

    qubits: int
    depth: int
    is_trained: bool
    is_brick: bool
    device: str = "cpu"

    def pairs(self) -> list[list[int]]:
        n, layers, random = self.qubits, range(self.depth), np.random.default_rng(0)
        if self.is_brick:
            return [[wire, wire + 1] for layer in layers for wire in range(layer % 2, n - 1, 2)]
        return [pair for _ in layers for pair in random.permutation(n).reshape(-1, 2).tolist()]

    def values(self, dtype: str) -> np.ndarray:
        real, imag = np.random.default_rng(1).normal(size=(2, len(self.pairs()), 4, 4))
        return np.linalg.qr(real + 1j * imag)[0].astype(np.result_type(dtype, np.complex64))


@dataclass(frozen=True)
class Molecule:
    """A chain of hydrogen atoms, 1 angstrom apart, in STO-3G.

    A step is the UCCSD energy and its gradient.
    """

    atoms: int
    device: str = "cpu"

    @property
    def qubits(self) -> int:
        return 2 * self.atoms

    @property
    def occupied(self) -> list[int]:
        return [first + orbital for orbital in range(self.atoms // 2) for first in (0, self.atoms)]

    def integrals(self) -> tuple[float, np.ndarray, np.ndarray]:
        from pyscf import ao2mo, gto, scf

        atoms = [("H", (0, 0, z)) for z in range(self.atoms)]
        molecule = gto.M(atom=atoms, basis="sto-3g", verbose=0)
        field = scf.RHF(molecule).run()
        orbitals = field.mo_coeff * np.sign(field.mo_coeff[0])  # the same signs in every process
        one = orbitals.T @ field.get_hcore() @ orbitals
        return molecule.energy_nuc(), one, ao2mo.kernel(molecule, orbitals)


@dataclass(frozen=True)
class Lucj:
    """Complex orbital rotations of both spins, with local controlled phases between them.

    The energy is that of a Molecule with as many atoms as orbitals.
    """

    orbitals: int
    pairs: int
    """The electrons of each spin."""
    rotations: int
    device: str = "cpu"

    def couplings(self) -> list[tuple[int, int]]:
        """Return the wires of each `cp`: neighbours of one spin, and then each orbital's spins."""
        n = self.orbitals
        return [(i, i + 1) for i in range(2 * n - 1) if i != n - 1] + [(i, i + n) for i in range(n)]

    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each k of a rotation exp(k - k^T + i (k + k^T)), and each layer's phases."""
        random, n = np.random.default_rng(0), self.orbitals
        shapes = (self.rotations, n, n), (self.rotations - 1, len(self.couplings()))
        return random.normal(0, 0.2, shapes[0]), random.normal(0, 0.5, shapes[1])


@dataclass(frozen=True)
class Hubbard:
    """The Hubbard model on an open square lattice, at quarter filling.

    A layer has exp(-i t (a^H b + b^H a)) on each edge, for both spins, and a `cp` on each site.
    """

    side: int
    layers: int
    repulsion: float = 4.0
    device: str = "cpu"

    def edges(self) -> list[tuple[int, int]]:
        sites = range(self.side**2)
        across = [(i, i + 1) for i in sites if (i + 1) % self.side]
        return across + [(i, i + self.side) for i in sites[: -self.side]]

    def occupied(self) -> list[int]:
        return [*range(0, self.side**2, 4)]

    def angles(self) -> np.ndarray:
        """Return each layer's angles, for the edges and then for the sites."""
        return np.random.default_rng(0).uniform(
            -1, 1, (self.layers, len(self.edges()) + self.side**2)
        )


@dataclass(frozen=True)
class Reservoir:
    """Each step has `reset` and `ry` on wire 0, a chain of `rzz`, and `rx` on all wires.

    The result is every Z after every step, without a gradient.
    """

    qubits: int
    steps: int
    device: str = "cpu"

    def angles(self) -> tuple[np.ndarray, np.ndarray]:
        """Return those of `rzz` and of `rx`, which all steps share."""
        rng = np.random.default_rng(0)
        return rng.uniform(-1, 1, self.qubits - 1), rng.uniform(0.5, 1.5, self.qubits)

    def inputs(self) -> np.ndarray:
        return np.random.default_rng(1).uniform(0, np.pi, self.steps)


@dataclass(frozen=True)
class Pulse:
    """An open Ising chain, with global drives along X and Y that are constant in each slice.

    Each spin decays. A step is the gradient of the final sum of Z by the drives.
    """

    qubits: int
    slices: int
    duration: float = 0.05
    rate: float = 0.05
    device: str = "cpu"

    def drives(self) -> np.ndarray:
        return np.random.default_rng(0).uniform(-1, 1, (self.slices, 2))


@dataclass(frozen=True)
class Heisenberg:
    """The Neel state under an open chain of XX + YY + ZZ. The result is the middle Z over time."""

    qubits: int
    count: int
    device: str = "cpu"

    def times(self) -> np.ndarray:
        return np.linspace(0, 2, self.count)


@dataclass(frozen=True)
class Wide:
    """A step is the gradient of a Pauli sum by w, in which each gate has its own angle.

    The ring has `h`, layers of `rzz` and `rx`, and the sum of ZZ and X. The other has brick layers
    of `ry`, `rz` and `cx`, and one ZZ in the middle.
    """

    qubits: int
    depth: int
    is_ring: bool
    device: str = "cpu"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.depth, 2, self.qubits

    def values(self, dtype: str) -> np.ndarray:
        return np.random.default_rng(0).uniform(-np.pi, np.pi, self.shape).astype(dtype)

    def gates(self, w: Any) -> Iterator[Gate]:
        n, wires = self.qubits, range(self.qubits)
        if self.is_ring:
            yield from (("h", (wire,), None) for wire in wires)
        for layer in range(self.depth):
            if self.is_ring:
                yield from (("rzz", (i, (i + 1) % n), w[layer, 0, i]) for i in wires)
                yield from (("rx", (i,), w[layer, 1, i]) for i in wires)
            else:
                yield from (("ry", (i,), w[layer, 0, i]) for i in wires)
                yield from (("rz", (i,), w[layer, 1, i]) for i in wires)
                yield from (("cx", (i, i + 1), None) for i in range(layer % 2, n - 1, 2))

    def terms(self) -> list[tuple[float, str, list[int]]]:
        n = self.qubits
        if not self.is_ring:
            return [(1.0, "ZZ", [n // 2 - 1, n // 2])]
        return [
            (1.0, word, [i, (i + 1) % n][: len(word)]) for word in ("ZZ", "X") for i in range(n)
        ]


@dataclass(frozen=True)
class MaxCut:
    """QAOA on a random 3-regular graph: `h`, then layers of `rzz` on each edge and `rx`.

    A step is the mean of ZZ over the edges, and its gradient by each layer's two angles.
    """

    qubits: int
    depth: int
    device: str = "cpu"

    def edges(self) -> list[tuple[int, int]]:
        import networkx

        return list(networkx.random_regular_graph(3, self.qubits, seed=1).edges)

    def weights(self, dtype: str) -> np.ndarray:
        return np.random.default_rng(0).uniform(-1, 1, (self.depth, 2)).astype(dtype)


@dataclass(frozen=True)
class Tree:
    """ry(x[i]) on each wire, and a binary tree of `special_unitary`s.

    A step is the root's <Z> for each sample, and the gradient of their sum by the gates' angles.
    """

    qubits: int
    batch: int
    device: str = "cpu"

    def features(self, dtype: str) -> np.ndarray:
        return np.random.default_rng(1).uniform(0, np.pi, (self.batch, self.qubits)).astype(dtype)

    def weights(self, dtype: str) -> np.ndarray:
        return np.random.default_rng(0).normal(0, 0.3, (self.qubits - 1, 15)).astype(dtype)


@dataclass(frozen=True)
class Xxz:
    """Trotter steps of an XXZ chain from the Neel state, as a truncated matrix product state.

    Each has `rxx`, `ryy` and `rzz` on the even pairs, and then on the odd ones. A step of the
    benchmark is each spin's Z, forwards only.
    """

    qubits: int
    depth: int
    max_bond: int
    device: str = "cpu"

    def angles(self, dtype: str) -> np.ndarray:
        return np.array([0.2, 0.2, 0.1], dtype)

    def pairs(self) -> list[tuple[int, int]]:
        """The odd pairs run backwards, which is the shortest path for an orthogonality centre."""
        firsts = *range(0, self.qubits - 1, 2), *reversed(range(1, self.qubits - 1, 2))
        return [(first, first + 1) for first in firsts] * self.depth


@dataclass(frozen=True)
class Lattice:
    """An Ising model on a square lattice, by truncated Pauli propagation.

    With a `max_weight`, each layer has `rxx` on each edge and `rz` on each site, each with its own
    angle. A step is the sum of XX over the edges and of Z over the sites, and its gradient.

    Otherwise the layers are Trotter steps of `rzz`, `rz` and `rx`, with three angles in all. A step
    of the benchmark is one ZZ in the middle, forwards only, at angles that no earlier step has had.
    """

    side: int
    depth: int
    max_weight: int | None = None
    min_coefficient: float = 0.0
    device: str = "cpu"

    @property
    def qubits(self) -> int:
        return self.side**2

    def _edges(self) -> list[tuple[int, ...]]:
        sites = range(self.qubits)
        across = [(site, site + 1) for site in sites if (site + 1) % self.side]
        return [*across, *[(site, site + self.side) for site in sites[: -self.side]]]

    def _words(self, *letters: str) -> list[tuple[str, tuple[int, ...]]]:
        places = {1: [(site,) for site in range(self.qubits)], 2: self._edges()}
        return [(word, wires) for word in letters for wires in places[len(word)]]

    def terms(self) -> list[tuple[str, tuple[int, ...]]]:
        middle = self.side * (self.side // 2) + self.side // 2
        return self._words("XX", "Z") if self.max_weight else [("ZZ", (middle - 1, middle))]

    def rotations(self) -> list[tuple[str, tuple[int, ...], int]]:
        """Return each gate's letters, its wires, and the index of its angle."""
        if self.max_weight:
            return [(*gate, index) for index, gate in enumerate(self.terms() * self.depth)]
        kinds = "ZZ", "Z", "X"
        return [
            (word, wires, kinds.index(word)) for word, wires in self._words(*kinds)
        ] * self.depth

    def angles(self, dtype: str) -> np.ndarray:
        if self.max_weight:
            return np.random.default_rng(0).uniform(-0.3, 0.3, len(self.rotations())).astype(dtype)
        return np.array([0.075, 0.05, 0.05], dtype)


MAIN = {
    "tiny": Workload(4, 6, 4),
    "small": Workload(4, 6, 256),
    "medium": Workload(10, 6, 64),
    "wide": Workload(16, 4, 8),
    "large": Workload(22, 4, 1),
    "scrambled": Workload(20, 10, 1, "scrambled"),
    "hessian": Workload(8, 6, 1, hessian=True),
}
OTHER_CIRCUITS = {
    **{
        f"{size}-{ansatz}": Workload(MAIN[size].qubits, MAIN[size].depth, MAIN[size].batch, ansatz)
        for size in ("medium", "wide")
        for ansatz in ("ring", "long-range", "reupload", "qaoa")
    },
    "small-reupload": Workload(4, 6, 256, "reupload"),
    "large-ring": Workload(22, 4, 1, "ring"),
    "small-odd": Workload(4, 6, 251),
    "medium-odd": Workload(10, 6, 37),
    "wide-odd": Workload(16, 4, 7),
}
NOISY: dict[str, Workload | Sampled] = {
    "noisy": Workload(6, 6, 32, noise=0.01),
    "density": Workload(8, 4, 1, noise=0.01, noisy_gate="cx"),
    "trajectories": Sampled(16, 4, 200),
    "trajectories-trained": Sampled(16, 4, 200, is_trained=True),
    "trajectories-20-trained": Sampled(20, 4, 100, is_trained=True),
    "damping": Sampled(16, 4, 200, "amplitude_damping"),
    "damping-trained": Sampled(16, 4, 200, "amplitude_damping", is_trained=True),
}
SCALING = {f"{qubits}-qubits": Workload(qubits, 4, 1, "ring") for qubits in range(4, 21, 4)}
MATRICES = {
    "su4": Matrices(16, 8, is_trained=True, is_brick=True),
    "volume": Matrices(22, 22, is_trained=False, is_brick=False),
}
MOLECULES = {f"h{atoms}": Molecule(atoms) for atoms in (8, 10, 12, 14)}
FERMIONS: dict[str, Lucj | Hubbard] = {"lucj": Lucj(12, 5, 3), "hubbard": Hubbard(4, 2)}
WIDE: dict[str, Workload | Wide] = {
    f"{name}{suffix}": workload
    for n, suffix in ((100, ""), (1000, "-1000"))
    for name, workload in (
        ("cone", Wide(n, 6, is_ring=False)),
        ("ising", Wide(n, 4, is_ring=True)),
        ("chain", Workload(n, 4, 8)),
    )
}
NETWORKS: dict[str, MaxCut | Tree | Xxz] = {
    "maxcut": MaxCut(100, 3),
    "maxcut-1000": MaxCut(1000, 3),
    "tree": Tree(256, 32),
    "xxz": Xxz(50, 12, 64),
}
LATTICES = {"grid": Lattice(8, 3, max_weight=6), "quench": Lattice(12, 20, min_coefficient=1e-6)}
HOSTED = {
    "jax-broadcast": Hosted(Workload(8, 4, 1024), "broadcast"),
    "jax-vmap": Hosted(Workload(8, 4, 1024), "vmap"),
    "autograd-jacobian": Hosted(Workload(8, 4, 1), "jacobian"),
    "autograd-changing": Hosted(Workload(8, 4, 1), "changing"),
}
EVERYDAY = {
    "shots": Everyday("shots", 12, 4, 16, shots=1000),
    "filters": Everyday("filters", 4, 6, 512, filters=16),
    "deep": Everyday("deep", 6, 100, 4096),
    "pennylane-shots": Everyday("pennylane", 12, 4, 1, shots=1000),
}
LARGER = {
    "batch-reupload": Workload(10, 6, 2048, "reupload"),
    "huge": Workload(24, 8, 1, "ring"),
}
"""Sizes that fill a GPU. With fewer layers, `huge` would run as a matrix product state."""
SLOW = {"damping-20-trained": Sampled(20, 4, 100, "amplitude_damping", is_trained=True)}
"""In no suite, since it takes minutes."""
DYNAMICS: dict[str, Reservoir | Pulse | Heisenberg] = {
    "reservoir": Reservoir(6, 200),
    "lindblad": Pulse(6, 100),
    "heisenberg": Heisenberg(18, 21),
}
Job = (
    Workload
    | Changing
    | Everyday
    | Sampled
    | Hosted
    | Matrices
    | Molecule
    | Lucj
    | Reservoir
    | Pulse
    | Heisenberg
    | Hubbard
    | Wide
    | MaxCut
    | Tree
    | Xxz
    | Lattice
)
WORKLOADS: dict[str, Job] = {
    **MAIN,
    **OTHER_CIRCUITS,
    **SCALING,
    **NOISY,
    **MATRICES,
    **MOLECULES,
    **FERMIONS,
    **DYNAMICS,
    **WIDE,
    **NETWORKS,
    **LATTICES,
    **HOSTED,
    **EVERYDAY,
    **LARGER,
    **SLOW,
    "changing": Changing(8, 60),
}
