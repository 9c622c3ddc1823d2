"""What the descriptors need to know of a group, and the two that are built in."""

from __future__ import annotations

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stp import checks
from stp.descriptors.coefficients import check_degree, clebsch_gordan
from stp.descriptors.invariants import Array, Generators

# The content of an `Irrep`: (l, p) for O(3), as in e3nn, and otherwise (number, group).
type Label = tuple[int, Any]
# A product of steps (generator, amount). The algebra's generators come first and take angles; the others take powers.
type Element = Iterable[tuple[int, float]]


class Group(ABC):
    """A compact group, with real orthogonal irreps: `O3`, `SO3`, or one made by `from_generators`."""

    name: str
    example: str  # an irrep's name, for messages

    @staticmethod
    def from_generators(
        name: str,
        *,
        algebra: Mapping[str, ArrayLike] | None = None,
        discrete: Mapping[str, ArrayLike] | None = None,
        coefficients: Mapping[tuple[str, str, str], ArrayLike] | None = None,
    ) -> Group:
        """The group whose generators act on each named irrep as that irrep's list of matrices.

        Its Clebsch-Gordan coefficients are solved for, except for the triples of irreps in `coefficients`.

        >>> mirror = Group.from_generators("C2", discrete={"even": [[[1]]], "odd": [[[-1]]]})
        >>> from stp import Irrep
        >>> Irrep("odd", group=mirror) * "odd"
        (even,)
        """
        from stp.descriptors.generated_groups import GeneratedGroup  # it is built on this module

        return GeneratedGroup(name, algebra, discrete, coefficients)

    @abstractmethod
    def find(self, name: str) -> Label | None:
        """The irrep of this name, given in lower case, if there is one."""

    @abstractmethod
    def name_of(self, ir: Label) -> str: ...

    @abstractmethod
    def dim(self, ir: Label) -> int: ...

    @abstractmethod
    def generators(self, ir: Label) -> Generators: ...

    @abstractmethod
    def candidates(self, first: Label, second: Label) -> Iterable[Label]:
        """In order, the irreps that the product may hold."""

    @abstractmethod
    def copies(self, first: Label, second: Label, third: Label) -> int:
        """How many times the product of the first two holds the third."""

    @abstractmethod
    def projections(self, first: Label, second: Label, third: Label) -> Array:
        """For each of those copies, its Clebsch-Gordan coefficients, of norm one."""

    @abstractmethod
    def endomorphisms(self, ir: Label) -> Array:
        """Orthogonal matrices that span those that commute with the irrep: the identity, then 0, 1 or 3 more."""

    def solutions(self, first: Label, second: Label, third: Label) -> int:
        """The number of independent equivariant products."""
        return self.copies(first, second, third) * len(self.endomorphisms(third))

    def coefficients(self, first: Label, second: Label, third: Label, solution: int = 0) -> Array:
        """One of those products. The projections come first, and then each of them times each further endomorphism."""
        solution = checks.position(solution, self.solutions(first, second, third), "the solution's number")
        turn, copy = divmod(solution, self.copies(first, second, third))
        projection = self.projections(first, second, third)[copy]
        return projection @ self.endomorphisms(third)[turn] if turn else projection

    def matrix(self, ir: Label, element: Element) -> Array:
        algebra, discrete = self.generators(ir)
        product = np.eye(self.dim(ir))
        for generator, amount in element:
            number = checks.position(generator, len(algebra) + len(discrete), f"a generator's number in {self}")
            if number < len(algebra):
                frequencies, modes = np.linalg.eigh(1j * algebra[number])
                step = ((modes * np.exp(-1j * _angle(amount) * frequencies)) @ modes.conj().T).real
            else:
                step = np.linalg.matrix_power(discrete[number - len(algebra)], checks.integer(amount, "a power"))
            product = product @ step
        return product

    def __repr__(self) -> str:
        return self.name


class _Rotations(Group):
    """SO(3) in e3nn's basis. The generators turn about x, y and z."""

    name, example = "SO(3)", "1"

    def find(self, name: str) -> Label | None:
        return (check_degree(int(name)), self) if re.fullmatch(r"[0-9]{1,9}", name) else None

    def name_of(self, ir: Label) -> str:
        return str(ir[0])

    def dim(self, ir: Label) -> int:
        return 2 * ir[0] + 1

    def generators(self, ir: Label) -> Generators:
        return Generators(_angular_momenta(ir[0]), np.zeros((0, self.dim(ir), self.dim(ir))))

    def candidates(self, first: Label, second: Label) -> Iterable[Label]:
        return ((l, self) for l in range(abs(first[0] - second[0]), first[0] + second[0] + 1))

    def copies(self, first: Label, second: Label, third: Label) -> int:
        return int(abs(first[0] - second[0]) <= third[0] <= first[0] + second[0])

    def projections(self, first: Label, second: Label, third: Label) -> Array:
        return clebsch_gordan(first[0], second[0], third[0])[None]

    def endomorphisms(self, ir: Label) -> Array:
        return np.eye(self.dim(ir))[None]

    def __reduce__(self) -> str:
        return "SO3"


class _RotationsAndInversion(_Rotations):
    """O(3), whose fourth generator is the inversion."""

    name, example = "O(3)", "1o"

    def find(self, name: str) -> Label | None:
        if not (found := re.fullmatch(r"([0-9]{1,9})\s*([eoy])", name)):
            return None
        l = check_degree(int(found[1]))
        return l, {"e": 1, "o": -1, "y": (-1) ** l}[found[2]]

    def name_of(self, ir: Label) -> str:
        return f"{ir[0]}{'e' if ir[1] == 1 else 'o'}"

    def generators(self, ir: Label) -> Generators:
        return Generators(_angular_momenta(ir[0]), ir[1] * np.eye(self.dim(ir))[None])

    def candidates(self, first: Label, second: Label) -> Iterable[Label]:
        return ((l, first[1] * second[1]) for l, _ in super().candidates(first, second))

    def copies(self, first: Label, second: Label, third: Label) -> int:
        return super().copies(first, second, third) if first[1] * second[1] == third[1] else 0

    def __reduce__(self) -> str:
        return "O3"


SO3: Group = _Rotations()
O3: Group = _RotationsAndInversion()


def element_of_angles(group: Group, alpha: float, beta: float, gamma: float, inversions: int = 0) -> Element:
    """Turn by `gamma` about y, by `beta` about x, and by `alpha` about y, as e3nn does."""
    if group not in (O3, SO3):
        raise ValueError(f"Euler angles and 3 x 3 matrices describe elements of O(3) and SO(3), not of {group}")
    inverts = checks.integer(inversions, "k") % 2
    if inverts and group is SO3:
        raise ValueError("SO(3) has no inversion, so k must be even and a matrix must have determinant 1")
    return [(1, alpha), (0, beta), (1, gamma), *[(3, 1)] * inverts]


def element_of_matrix(group: Group, matrix: ArrayLike) -> Element:
    given = checks.real_array(matrix, "the matrix").astype(np.float64)
    if given.shape != (3, 3) or not np.allclose(given @ given.T, np.eye(3), rtol=0, atol=1e-5):
        raise ValueError(f"expected one orthogonal matrix of shape (3, 3), got {checks.brief(given.tolist())}")
    inverts = int(np.linalg.det(given) < 0)
    rotation = -given if inverts else given
    alpha, beta = polar_angles(*rotation[:, 1])
    # Gamma comes from what is left, which stays right at the poles, where alpha is arbitrary.
    left = SO3.matrix((1, SO3), [(0, -beta), (1, -alpha)]) @ rotation
    return element_of_angles(group, alpha, beta, math.atan2(left[0, 2], left[0, 0]), inverts)


def polar_angles(x: float, y: float, z: float) -> tuple[float, float]:
    """The alpha and beta that turn the y axis towards this vector."""
    return math.atan2(x, z), math.atan2(math.hypot(x, z), y)


def _angle(given: Any) -> float:
    angle = checks.real_array(given, "an angle")
    if angle.ndim or not np.isfinite(angle):
        raise ValueError(f"an angle must be one finite number, got {checks.brief(given)}")
    return float(angle)


@functools.cache
def _angular_momenta(l: int) -> Array:
    """They couple a vector and the irrep to the irrep, so they are a multiple of those coefficients."""
    momenta = -math.sqrt(l * (l + 1) * (2 * l + 1)) * clebsch_gordan(1, l, l) if l else np.zeros((3, 1, 1))
    momenta.setflags(write=False)
    return momenta
