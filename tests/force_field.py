"""A small force field that uses every kind of step, and graphs to run it on."""

import torch

import stp

SPECIES = 3


class ForceField(torch.nn.Module):
    def __init__(self, channels=4, hidden=4, backend="auto"):
        super().__init__()
        irreps = f"{channels}x0e+{channels}x1o"
        self.embedding = torch.nn.Parameter(torch.randn(SPECIES, channels))
        self.harmonics = stp.SphericalHarmonics([0, 1], normalize=True, backend=backend)
        product = stp.ChannelwiseTensorProduct(f"{channels}x0e", "0e+1o", backend=backend)
        self.convolution = stp.Convolution(product)
        self.radial = torch.nn.Parameter(torch.randn(hidden, product.weight_numel) / hidden**0.5)
        self.linear = stp.Linear(product.irreps_out, irreps, species=SPECIES, backend=backend)
        self.contraction = stp.SymmetricContraction(irreps, f"{channels}x0e", 3, SPECIES, backend=backend)
        self.register_buffer("frequencies", torch.linspace(0.3, 2, hidden))

    def forward(self, positions, species, senders, receivers):
        """The energy and the forces."""
        positions = positions.detach().requires_grad_()
        vectors = positions[receivers] - positions[senders]
        hidden = (vectors.square().sum(1, keepdim=True) * self.frequencies).cos()
        x = self.convolution(
            self.embedding[species], self.harmonics(vectors), (hidden, self.radial), senders, receivers
        )
        energy = self.contraction(self.linear(x.tanh(), species) + 0.1, species).sum()
        return energy.detach(), -torch.autograd.grad(energy, positions)[0]


def system(atoms, edges, device="cpu"):
    """Random arguments for a `ForceField`. No edge joins an atom to itself."""
    senders = torch.randint(atoms, (edges,))
    receivers = (senders + torch.randint(1, max(atoms, 2), (edges,))) % atoms
    return tuple(x.to(device) for x in (torch.rand(atoms, 3), torch.randint(SPECIES, (atoms,)), senders, receivers))


def dynamic_shapes():
    atoms, edges = torch.export.Dim("atoms"), torch.export.Dim("edges")
    return {0: atoms}, {0: atoms}, {0: edges}, {0: edges}
