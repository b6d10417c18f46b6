"""Numerical programs in plain PyTorch. On most, fusing whatever can be fused would cost time, memory or many kernels.

Each takes `wrap`, as the blocks do, and returns a step.
"""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from timing import Step, Wrap


def heat_stencil(wrap: Wrap) -> Step:
    """Explicit time steps on a plate whose edges are held."""

    def diffuse(plate: torch.Tensor) -> torch.Tensor:
        plate = plate.clone()
        for _ in range(20):
            neighbours = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
            plate[1:-1, 1:-1] += 0.2 * (neighbours - 4 * plate[1:-1, 1:-1])
        return plate

    return partial(wrap(diffuse), torch.rand(1536, 1536))


def sinkhorn_iterations(wrap: Wrap) -> Step:
    """Optimal transport between two clouds of points, in the log domain."""

    def potentials(cost: torch.Tensor, blur: float = 0.05) -> tuple[torch.Tensor, torch.Tensor]:
        rows, columns = cost.new_zeros(len(cost), 1), cost.new_zeros(1, len(cost))
        for _ in range(8):
            rows = -blur * ((columns - cost) / blur).logsumexp(1, keepdim=True)
            columns = -blur * ((rows - cost) / blur).logsumexp(0, keepdim=True)
        return rows, columns

    return partial(wrap(potentials), torch.cdist(*torch.rand(2, 1536, 2)).square())


def second_derivatives(wrap: Wrap) -> Step:
    """A physics-informed network: its loss holds the Laplacian of its output."""
    layers = [torch.nn.Linear(inputs, 64) for inputs in (2, 64, 64, 64)]
    network = torch.nn.Sequential(
        *(each for layer in layers for each in (layer, torch.nn.Tanh())), torch.nn.Linear(64, 1)
    )
    points, weights = torch.rand(10_000, 2, requires_grad=True), [layer.weight for layer in layers]

    def slope(values: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0]

    def step() -> tuple[torch.Tensor, ...]:
        first = slope(network(points))
        laplacian = slope(first[:, 0])[:, 0] + slope(first[:, 1])[:, 1]
        return torch.autograd.grad((laplacian + 1).square().mean(), weights)

    return step


def nearest_centroids_in_chunks(wrap: Wrap) -> Step:
    """The chunks exist to bound memory, so their products must not all be alive at once."""

    def distances(points: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
        lengths = centroids.square().sum(1)
        return torch.cat([(lengths - 2 * (chunk @ centroids.T)).amin(1) for chunk in points.chunk(12)])

    return partial(wrap(distances), torch.randn(3072, 24), torch.randn(32_768, 24))


def accumulated_gradients(wrap: Wrap) -> Step:
    """Each micro-batch makes weight-sized gradients, which eager adds and frees at once."""
    network = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 1024))
    forward, batches = wrap(network), torch.randn(12, 24, 1024)

    def step() -> list[torch.Tensor | None]:
        network.zero_grad()
        for batch in batches:
            F.mse_loss(forward(batch), batch).backward()
        return [parameter.grad for parameter in network.parameters()]

    return step


def gated_recurrence_with_backward(wrap: Wrap) -> Step:
    """The backward of each time step's slice is a whole tensor that is mostly zeros."""
    leaves = tuple(torch.rand(40, 8, 2048, requires_grad=True) for _ in range(2))

    @wrap
    def last_state(gates: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        state = inputs[0]
        for time in range(1, len(inputs)):
            state = gates[time] * state + (1 - gates[time]) * inputs[time]
        return state

    return lambda: torch.autograd.grad(last_state(*leaves).mean(), leaves)


def repeated_smoothing(wrap: Wrap) -> Step:
    """Every pass reads its input at three shifts, so inlining the passes multiplies the work."""

    def smooth(signal: torch.Tensor) -> torch.Tensor:
        for _ in range(24):
            signal = 0.25 * (signal[:-2] + signal[2:]) + 0.5 * signal[1:-1]
        return signal

    return partial(wrap(smooth), torch.randn(800_000))


def collating_many_samples(wrap: Wrap) -> Step:
    def collate(samples: list[torch.Tensor]) -> list[torch.Tensor]:
        return [torch.stack(samples[start : start + 1500]) for start in range(0, 500, 50)]

    return partial(wrap(collate), [torch.randn(3, 256) for _ in range(2000)])


def running_statistic(wrap: Wrap) -> Step:
    """A new number of parts on every turn, and a value read on the host."""

    def spreads(frames: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return torch.tensor([float(torch.stack(frames[:count]).amax()) for count in range(1, len(frames))])

    return partial(wrap(spreads), torch.randn(100, 5000).unbind())


def solver_of_varying_length(wrap: Wrap) -> Step:
    start, counts = torch.rand(300_000), itertools.cycle(range(31, 54))

    @wrap
    def integrate(population: torch.Tensor, count: int) -> torch.Tensor:
        for _ in range(count):
            population = population + 0.02 * population * (1 - population)
        return population

    return lambda: integrate(start, next(counts))


def pairwise_forces(wrap: Wrap) -> Step:
    """The innermost axis has three elements."""

    def forces(atoms: torch.Tensor) -> torch.Tensor:
        offsets = atoms.unsqueeze(1) - atoms
        return (offsets * torch.exp(-(offsets * offsets).sum(2, keepdim=True))).sum(0)

    return partial(wrap(forces), torch.randn(900, 3))


def pooling_a_waveform(wrap: Wrap) -> Step:
    """Torch chooses a slower kernel for this under any dispatch mode."""
    return partial(wrap(lambda audio: F.max_pool1d(audio, 4)), torch.randn(16, 32, 16_000))


PROGRAMS = (
    heat_stencil,
    sinkhorn_iterations,
    second_derivatives,
    nearest_centroids_in_chunks,
    accumulated_gradients,
    gated_recurrence_with_backward,
    repeated_smoothing,
    collating_many_samples,
    running_statistic,
    solver_of_varying_length,
    pairwise_forces,
    pooling_a_waveform,
)
