"""Each model as a function from edge vectors to the atoms' energies, which never waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from ase.data import chemical_symbols
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stp.runtime.models.replacement import is_a, replacement_of
from stp.runtime.models.scope import remembering


class Potential:
    cutoff: float
    elements: dict[int, int]  # from atomic numbers to the model's species

    def __init__(self, model: Any) -> None:
        self.model = model

    def species(self, numbers: Sequence[int]) -> list[int]:
        if unknown := set(numbers) - self.elements.keys():
            raise ValueError(f"the atoms include {_symbols(unknown)}, but the model knows {_symbols(self.elements)}")
        return [self.elements[number] for number in numbers]

    def constants(self, species: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """The part of the model's input that stays the same while the atoms move."""
        raise NotImplementedError

    def energies(self, constants: dict[str, Tensor], pairs: Tensor, vectors: Tensor) -> Tensor:
        """Each vector points from the atom in `pairs[0]`, which receives the message, to that in `pairs[1]`."""
        raise NotImplementedError


class Mace(Potential):
    def __init__(self, model: Any, head: str | None) -> None:
        super().__init__(model)
        if hasattr(model, "joint_embedding"):
            raise ValueError(f"the model needs {', '.join(model.embedding_specs)}, but is given only atoms and a cell")
        self.cutoff = float(model.r_max)
        self.elements = {number: index for index, number in enumerate(model.atomic_numbers.tolist())}
        heads = list(getattr(model, "heads", ["Default"]))
        self.head = 0 if head is None and len(heads) == 1 else _find(head, heads, "default")

    def constants(self, species: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        attributes = nn.functional.one_hot(species, len(self.elements)).to(dtype)
        return {
            "node_attrs": attributes,
            "batch": torch.zeros_like(species),
            "ptr": species.new_tensor([0, len(species)]),
            "head": species.new_tensor([self.head]),
            "cell": attributes.new_zeros(3, 3),
        }

    def energies(self, constants: dict[str, Tensor], pairs: Tensor, vectors: Tensor) -> Tensor:
        # With all atoms at the origin, the edges are their shifts. MACE's point from the sender to the receiver.
        edges = {"positions": vectors.new_zeros(len(constants["batch"]), 3), "shifts": -vectors}
        with _LikeTheModel(vectors.dtype):
            return self.model(constants | edges | {"edge_index": pairs.flip(0)}, compute_force=False)["node_energy"]


class _LikeTheModel(TorchFunctionMode):
    """Puts MACE's plain numbers in the model's dtype and on its device. Unlike torch's defaults, it is one thread's."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        if function is torch.zeros:  # the mask that picks a head
            named = {"dtype": self.dtype} | named
        elif function is Tensor.__setitem__ and isinstance(arguments[2], int | float):
            target, index, number = arguments  # torch would copy that mask's 1 from the host, and wait
            arguments = target, index, target.new_full((), number)
        elif function is Tensor.mul and isinstance(arguments[-1], float) and not arguments[0].is_floating_point():
            arguments = arguments[0].to(self.dtype), arguments[1]  # ZBL's charges
        return function(*arguments, **named)


class SevenNet(Potential):
    def __init__(self, model: Any, head: str | None) -> None:
        super().__init__(model)
        if not model.type_map or not model.cutoff:
            raise ValueError("the model must have a type_map and a cutoff")
        self.cutoff, self.elements = float(model.cutoff), dict(model.type_map)
        modalities = model.modal_map or {}
        self.modality = [*modalities.values()][_find(head, [*modalities])] if modalities or head is not None else 0

    def constants(self, species: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        # These suit the model whether or not it is set to take batches.
        return {"x": species, "batch": torch.zeros_like(species), "modal_type": species.new_tensor([self.modality])}

    def energies(self, constants: dict[str, Tensor], pairs: Tensor, vectors: Tensor) -> Tensor:
        data = constants | {"edge_index": pairs, "edge_vec": vectors}
        replacement: Any = replacement_of(self.model)
        # The model's own forward copies tables from the host, and goes on to the total energy and the forces.
        with remembering():
            for step in replacement.steps() if replacement and replacement.in_charge() else self.model:
                if is_a(step, "sevenn", "AtomReduce"):
                    break
                data = step(data)
        return data["atomic_energy"].flatten()


def potential_of(model: Any, head: str | None) -> Potential:
    if is_a(model, "mace", "MACE") or is_a(model, "mace", "ScaleShiftMACE"):
        return Mace(model, head)
    if is_a(model, "sevenn", "AtomGraphSequential"):
        return SevenNet(model, head)
    raise TypeError(
        f"model must be a MACE, a ScaleShiftMACE or SevenNet's AtomGraphSequential, but is {type(model).__name__}"
    )


def _find(head: str | None, names: list[str], default: str | None = None) -> int:
    if head in names:
        return names.index(head)
    wanted = default if head is None else str(head).strip().lower()
    found = [number for number, name in enumerate(names) if name.lower() == wanted]
    if len(found) != 1:
        raise ValueError(f"head must be {f'one of {names}' if names else 'None for this model'}, but is {head!r}")
    return found[0]


def _symbols(numbers: Any) -> str:
    return ", ".join(chemical_symbols[n] if 0 <= n < len(chemical_symbols) else str(n) for n in sorted(numbers))
