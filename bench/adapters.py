"""How each library is built and called. Converting tensors to its conventions is never timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.cases import Case
from bench.contraction import fitted_weights
from bench.einsum import descriptor_of
from bench.problem import Call, Graph, Indices, Instance, Operand, Problem, differentiate
from bench.variants import DESCRIPTOR, Variant

Reorder = Callable[[Tensor], Tensor]


@dataclass
class Runner:
    bind: Callable[[Any], Call]
    """Prepares an instance's indices, and gives the function to time."""
    layout: str = "mul_ir"
    reorder: dict[str, Reorder] = field(default_factory=dict)
    """Permutations from e3nn's order to the library's, by operand; for a peer's contraction, a change of basis."""
    scale: float = 1.0
    """What the library's results must be multiplied by to equal e3nn's."""

    def convert(self, operand: Operand, values: Tensor) -> Tensor:
        if operand.irreps is not None and self.layout == "ir_mul":
            blocks = zip(operand.irreps, values.split([block.dim for block in operand.irreps], dim=1), strict=True)
            values = torch.cat([v.unflatten(1, (mul, ir.dim)).mT.flatten(1) for (mul, ir), v in blocks], dim=1)
        return self.reorder[operand.name](values).contiguous() if operand.name in self.reorder else values

    def step(self, instance: Instance, order: int) -> Callable[[], Any]:
        operands = instance.problem.arguments(order)
        arguments = [self.convert(operand, instance.draw(i)) for i, operand in enumerate(operands)]
        for argument in arguments[: len(instance.problem.inputs) + (order == 2)]:
            argument.requires_grad_(order > 0)
        return functools.partial(differentiate, self.bind(instance.indices), arguments, order)


def build(variant: Variant, problem: Problem, device: torch.device) -> Runner:
    """Modules are built in torch's default dtype."""
    builders = {
        "stp": _stp,
        "e3nn": _e3nn,
        "e3nn-compiled": _e3nn,
        "einsum": _e3nn,
        "cuequivariance": _cuequivariance,
        "openequivariance": _openequivariance,
        "luna": _luna,
        "sphericart": _sphericart,
    }
    runner = builders[variant.library.name](variant, problem, device)
    runner.layout = variant.layout
    if variant.compiles_each_size:
        runner.bind = functools.partial(_under_torch_compile, runner.bind)
    if problem.case.species and problem.case.kind == "linear" and builders[variant.library.name] is not _e3nn:
        # The product with a one-hot counts every species as an input when it normalises.
        runner.reorder, runner.scale = {"weight": problem.by_species}, problem.case.species**-0.5
    return runner


def _under_torch_compile(bind: Callable[[Any], Call], indices: Indices) -> Call:
    torch.compiler.reset()  # torch limits how often one function may be compiled
    return torch.compile(bind(indices), fullgraph=True, dynamic=False)


def stp_module(problem: Problem, layout: str, backend: str = "auto") -> Any:
    import stp

    case, kept = problem.case, [str(ir) for ir in problem.kept]
    if case.custom:
        return stp.compile(descriptor_of(case.custom), backend)
    common: dict[str, Any] = {"layout": layout, "backend": backend}
    options: dict[str, Any] = {"shared_weights": case.shared, "internal_weights": False, **common}
    builders: dict[str, Callable[[], Any]] = {
        "uvu": lambda: stp.ChannelwiseTensorProduct(case.in1, case.in2, kept, **options),
        "uvw": lambda: stp.FullyConnectedTensorProduct(case.in1, case.in2, case.out, **options),
        "full": lambda: stp.FullTensorProduct(case.in1, case.in2, kept, **common),
        "linear": lambda: stp.Linear(case.in1, case.out, species=case.species or None, **options),
        "harmonics": lambda: stp.SphericalHarmonics(problem.out.ls, True, "component", **common),
        "contraction": lambda: stp.SymmetricContraction(case.in1, case.out, case.degree, case.species, **common),
        "instructions": lambda: stp.TensorProduct(case.in1, case.in2, case.out, case.instructions, **options),
    }
    return builders[case.kind]()


def _stp(variant: Variant, problem: Problem, device: torch.device) -> Runner:
    import stp

    case, module = problem.case, stp_module(problem, variant.layout).to(device)
    by_species = {"weight": lambda flat: flat.view(case.species, -1)} if case.kind == "contraction" else {}
    if DESCRIPTOR in variant.method.split() and not case.custom:
        return Runner(functools.partial(_by_descriptor, problem, stp.compile(module.descriptor)), reorder=by_species)
    if case.kind == "contraction":
        return Runner(lambda index: lambda x, weight: module(x, index, weight), reorder=by_species)
    if case.species:
        return Runner(lambda index: functools.partial(module, species=index))
    if not case.on_graph:
        return Runner(lambda _: module)
    convolution = stp.Convolution(module)

    def bind(graph: Graph) -> Call:
        plain = (graph.senders, graph.receivers, graph.nodes)
        edges = plain if variant.method == "plain" else (stp.Graph(*plain),)
        if case.radial:
            return lambda x, y, hidden, matrix: convolution(x, y, (hidden, matrix), *edges)
        return lambda x, y, weight: convolution(x, y, weight, *edges)

    return Runner(bind)


def _by_descriptor(problem: Problem, compiled: Call, indices: Indices) -> Call:
    """A descriptor takes its weights first, and leaves the normalising of vectors to torch."""
    import stp

    if isinstance(indices, Graph):
        graph = stp.Graph(indices.senders, indices.receivers, indices.nodes)
        edges = {"gather": {1: graph.senders}, "scatter": graph.receivers}
        if not problem.case.radial:
            return lambda x, y, weight: compiled(weight, x, y, **edges)
        layer = stp.SegmentedTensorProduct.from_subscripts("hw,h,w")
        layer.add_path(None, None, None, dims={"h": problem.case.radial, "w": problem.weights})
        expand = stp.compile(layer)
        return lambda x, y, hidden, matrix: compiled(expand(matrix.flatten(), hidden), x, y, **edges)
    if indices is not None:
        return lambda x, weight: compiled(weight, x, gather={0: indices})
    if problem.case.kind == "harmonics":
        return lambda x: compiled(torch.nn.functional.normalize(x))
    return (lambda *inputs: compiled(inputs[-1], *inputs[:-1])) if problem.weights else compiled


def _e3nn(variant: Variant, problem: Problem, device: torch.device) -> Runner:
    module = problem.e3nn_module().to(device)
    return Runner(lambda indices: problem.unfused(module, indices))


def _cuequivariance(variant: Variant, problem: Problem, device: torch.device) -> Runner:
    """The polynomial between two transpositions, as its own modules are, but with `split_mode` applied."""
    import cuequivariance as cue
    import cuequivariance_torch as cuet
    from cuequivariance.group_theory.experimental.e3nn import O3_e3nn

    case, dtype = problem.case, torch.get_default_dtype()
    if variant.method != "naive":
        import cuequivariance_ops_torch  # noqa: F401  Without it, every method silently becomes "naive".
    if case.kind == "harmonics":
        harmonics = cuet.SphericalHarmonics(problem.out.ls, device=device, math_dtype=dtype, method=variant.method)
        return Runner(lambda _: harmonics)

    in1, in2, out = (cue.Irreps(O3_e3nn, str(irreps)) for irreps in (problem.in1, problem.in2, problem.out))
    if case.kind == "contraction":
        options = {"layout": getattr(cue, variant.layout), "device": device, "dtype": dtype, "method": variant.method}
        return _cuequivariance_contraction(case, cuet.SymmetricContraction(in1, out, case.degree, 1, **options))
    kept = [ir for _, ir in out]
    descriptor = {
        "uvu": lambda: cue.descriptors.channelwise_tensor_product(in1, in2, kept),
        "uvw": lambda: cue.descriptors.fully_connected_tensor_product(in1, in2, out),
        "full": lambda: cue.descriptors.full_tensor_product(in1, in2, kept),
        "linear": lambda: cue.descriptors.linear(in1, out),
    }[case.kind]()
    if variant.method == "uniform_1d":
        descriptor = descriptor.flatten_coefficient_modes().squeeze_modes()
        if not descriptor.all_same_segment_shape():
            descriptor = descriptor.split_mode("u", math.gcd(*(mul for mul, _ in in1)))
    polynomial = cuet.SegmentedPolynomial(descriptor.polynomial, method=variant.method, math_dtype=dtype).to(device)

    def transposition(irreps: Any, source: Any, target: Any) -> Reorder:
        if variant.layout == "ir_mul" or all(mul == 1 for mul, _ in irreps):
            return lambda values: values
        return cuet.TransposeIrrepsLayout(irreps, source=source, target=target, device=device)

    first, second = (transposition(irreps, cue.mul_ir, cue.ir_mul) for irreps in (in1, in2))
    back = transposition(out, cue.ir_mul, cue.mul_ir)

    def bind_species(index: Tensor) -> Call:
        if variant.method != "indexed_linear":
            return lambda x, w: back(polynomial([w, first(x)], {0: index})[0])
        ascending, order = index.sort()  # this method takes only sorted rows
        inverse = order.argsort()
        return lambda x, w: back(
            polynomial([w, first(x).index_select(0, order)], {0: ascending})[0].index_select(0, inverse)
        )

    def bind(graph: Graph | None) -> Call:
        if graph is not None:
            gather, scatter = {1: graph.senders}, {0: graph.receivers}
            return problem.with_radial_layer(
                lambda x, y, w: back(polynomial([w, first(x), second(y)], gather, {0: x}, scatter)[0])
            )
        if case.kind == "full":
            return lambda x, y: back(polynomial([first(x), second(y)])[0])
        if case.kind == "linear":
            return lambda x, w: back(polynomial([w, first(x)])[0])
        return lambda x, y, w: back(polynomial([w, first(x), second(y)])[0])

    return Runner(bind_species if case.species else bind, reorder={"weight": torch.atleast_2d})


def _cuequivariance_contraction(case: Case, module: Any) -> Runner:
    """The steps of the module's own call, with weights that are passed in."""

    def bind(index: Tensor) -> Call:
        gather = {0: index.int()}
        return lambda x, w: module.transpose_out(module.f([w, module.transpose_in(x)], input_indices=gather)[0])

    return Runner(bind, reorder={"weight": fitted_weights(case, lambda w, x: module.etp.polynomial(w, x)[0])})


def _openequivariance(variant: Variant, problem: Problem, device: torch.device) -> Runner:
    import openequivariance as oeq

    real = np.float64 if torch.get_default_dtype() == torch.float64 else np.float32
    description = oeq.TPProblem(
        *(oeq.Irreps(str(irreps)) for irreps in (problem.in1, problem.in2, problem.out)),
        problem.instructions,
        shared_weights=problem.case.shared,
        internal_weights=False,
        irrep_dtype=real,
        weight_dtype=real,
        layout=variant.layout,
    )
    deterministic = variant.method == "deterministic"
    if problem.case.on_graph:
        module = oeq.TensorProductConv(description, deterministic=deterministic)
    else:
        module = oeq.TensorProduct(description)

    def bind(graph: Graph | None) -> Call:
        if graph is None:
            return module
        by_sender = torch.argsort(graph.senders * graph.nodes + graph.receivers) if deterministic else None
        return problem.with_radial_layer(lambda x, y, w: module(x, y, w, graph.receivers, graph.senders, by_sender))

    return Runner(bind, reorder=dict.fromkeys(("weight", "matrix"), module.reorder_weights_from_e3nn))


def _luna(variant: Variant, problem: Problem, device: torch.device) -> Runner:
    import LunaEquivariance as luna

    case = problem.case
    options = {"shared_weights": case.shared, "internal_weights": False, "dtype": torch.get_default_dtype()}
    if case.kind == "harmonics":
        module = luna.SphericalHarmonics(problem.out.ls, True, "component")
    elif case.kind == "linear":
        module = luna.Linear(case.in1, case.out, **options)
    else:
        product = luna.TensorProductConv if case.on_graph else luna.TensorProduct
        module = product(case.in1, case.in2, str(problem.out), problem.instructions, **options)
    module = module.to(device)

    def bind(graph: Graph | None) -> Call:
        if graph is None:
            return module
        prepared = module.create_graph(graph.senders, graph.receivers, graph.nodes)
        return problem.with_radial_layer(lambda x, y, w: module(x, y, w, graph=prepared))

    return Runner(bind)


def _sphericart(variant: Variant, problem: Problem, device: torch.device) -> Runner:
    """Its polar axis is the last, where e3nn's is the middle one, and its harmonics integrate to one."""
    import sphericart.torch

    module = sphericart.torch.SphericalHarmonics(problem.out.lmax)
    return Runner(lambda _: module, reorder={"x": lambda x: x.roll(1, dims=1)}, scale=math.sqrt(4 * math.pi))
