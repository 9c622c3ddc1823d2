"""Irreps and the prebuilt descriptors."""

from stp.descriptors.coefficients import clebsch_gordan
from stp.descriptors.contraction import symmetric_contraction
from stp.descriptors.harmonics import spherical_harmonics
from stp.descriptors.irreps import Irrep, Irreps
from stp.descriptors.linear_maps import linear
from stp.descriptors.products import (
    channelwise_tensor_product,
    elementwise_tensor_product,
    full_tensor_product,
    fully_connected_tensor_product,
    tensor_product,
)
from stp.descriptors.rearrangements import inversion, transpose
from stp.descriptors.rotations import fixed_rotation, rotation
from stp.descriptors.so2 import so2_product
from stp.descriptors.square import tensor_square

__all__ = [
    "Irrep",
    "Irreps",
    "channelwise_tensor_product",
    "clebsch_gordan",
    "elementwise_tensor_product",
    "fixed_rotation",
    "full_tensor_product",
    "fully_connected_tensor_product",
    "inversion",
    "linear",
    "rotation",
    "so2_product",
    "spherical_harmonics",
    "symmetric_contraction",
    "tensor_product",
    "tensor_square",
    "transpose",
]
