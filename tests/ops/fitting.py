"""Arguments that must fit one another, such as indices and what they index. `calls.py` makes the others."""

import math
import re

import torch

_MAKERS = {}


def makes(pattern):
    return lambda maker: _MAKERS.setdefault(pattern, maker)


def maker_for(name):
    return next((maker for pattern, maker in _MAKERS.items() if re.fullmatch(pattern, name)), None)


def arguments(name, op, scene, rng, seed):
    """By their names in the schema. Seeds 0 and 1 give calls that are fused."""
    maker = maker_for(name)
    return maker(Maker(name, op, scene, rng, seed)) if maker else {}


class Maker:
    def __init__(self, name, op, scene, rng, seed):
        self.name, self.op, self.scene, self.rng, self.seed = name, op, scene, rng, seed
        self.shape = scene.shape or (3,)
        self.axis = self.typically(len(self.shape) - 1, rng.randrange(len(self.shape)))
        self.dim = self.axis - len(self.shape) * rng.randrange(2)
        self.tensor = scene.tensor

    def now_and_then(self, unusual, usual):
        return unusual if self.seed > 1 and self.rng.random() < 0.2 else usual

    def typically(self, typical, other):
        """Seed 1 makes the call that the table in the docs describes."""
        return typical if self.seed == 1 else other

    def of_rank(self, rank):
        return (2, 3, 2, 4, 3, *self.shape)[-rank:]

    def spliced(self, *sizes):
        return (*self.shape[: self.axis], *sizes, *self.shape[self.axis + 1 :])

    def indices(self, position, shape, size, low=0):
        """Now and then in int32, or out of range. Eager's backwards trust their indices, and would write anywhere."""
        beyond = (low, size) if "backward" in self.name else self.rng.choice([(low - 1, size), (low, size + 1)])
        low, high = self.now_and_then(beyond, (low, size))
        values = torch.randint(low, max(high, 1), shape, generator=self.scene.generator)
        return self.scene.laid_out(position, values.to(self.now_and_then(torch.int32, torch.int64)))

    def between(self, position, shape, low, high):
        values = torch.randint(9, shape, generator=self.scene.generator) / 8 * (high - low) + low
        return self.scene.laid_out(position, values.to(self.scene.dtype(position)))


@makes("arange")
def _(make):
    start, step = make.now_and_then((0.5, 0.3), (0, 1) if make.op is torch.ops.aten.arange.default else (2, 3))
    return {"start": start, "end": make.now_and_then(-7.0, 3 + math.prod(make.shape) % 100), "step": step}


@makes("eye")
def _(make):
    return {"n": make.shape[0], "m": make.shape[-1] + 1}


@makes("tri[lu]")
def _(make):
    return {"diagonal": make.now_and_then(2**40, make.rng.randint(-3, 3))}


@makes("embedding(_dense_backward)?")
def _(make):
    *rows, width = make.shape
    count = 5 if make.typically(0, make.rng.randrange(2)) else 3 * math.prod(rows) + 2
    given = {"weight": make.tensor(0, (count, width)), "grad_output": make.tensor(0, make.shape), "num_weights": count}
    return given | {"indices": make.indices(1, rows, count), "padding_idx": make.rng.choice([-1, 1]), "sparse": False}


@makes("index_select|index_add")
def _(make):
    index = make.indices(1, (4,), make.shape[make.axis])
    return {
        "self": make.tensor(0, make.shape),
        "dim": make.dim,
        "index": index,
        "source": make.tensor(2, make.spliced(4)),
    }


@makes("gather|scatter(_add)?")
def _(make):
    size, count = make.shape[make.axis], make.typically(1, make.rng.choice([1, 3]))
    shape = make.spliced(count)
    index = make.indices(1, make.now_and_then([max(each - 1, 1) for each in shape], shape), size)
    source = make.tensor(2, make.now_and_then(make.spliced(4), shape))
    return {"self": make.tensor(0, make.shape), "dim": make.dim, "index": index, "src": source, "sparse_grad": False}


@makes("index(_put)?")
def _(make):
    rank = len(make.shape)
    count = make.rng.randint(1, min(rank, 3))
    axes = make.rng.sample(range(rank), count) if make.name == "index" else range(count)
    shapes = make.rng.choices([(4,), (2, 1), (2, 4), ()], k=count)
    given = {
        at: make.indices(at + 1, shape, make.shape[at], -make.shape[at]) for at, shape in zip(axes, shapes, strict=True)
    }
    values = make.tensor(2, (*torch.broadcast_shapes(*shapes), *make.shape[count:]))
    indices = [given.get(axis) for axis in range(max(axes) + 1)]
    return {"self": make.tensor(0, make.shape), "indices": indices, "values": values, "accumulate": True}


@makes(r"nll_loss\w+")
def _(make):
    shape = make.of_rank(4 if "2d" in make.name else make.now_and_then(1, 2))
    classes, rows = shape[:2][-1], shape[:1] + shape[2:] if shape[1:] else ()
    ignored, reduction = make.rng.choice([-100, 0]), make.rng.randrange(3)
    target = make.indices(1, rows, classes)
    given = {"self": make.tensor(0, shape), "target": target.masked_fill(target == 2, ignored) if ignored else target}
    given |= {"weight": make.rng.choice([None, make.between(2, (classes,), 1, 2)]), "ignore_index": ignored}
    given |= {"grad_output": make.tensor(3, () if reduction else rows), "total_weight": make.between(3, (), 1, 9)}
    return given | {"reduction": reduction}


@makes("binary_cross_entropy(_backward)?")
def _(make):
    high = make.now_and_then(1.25, 1)
    return {"self": make.between(0, make.scene.shape, 0, high), "target": make.between(1, make.scene.shape, 0, high)}


@makes("glu(_backward)?")
def _(make):
    x = make.tensor(0, make.spliced(2 * make.shape[make.axis]))
    return {"self": x, "grad_output": make.tensor(1, make.shape), "dim": make.dim}


@makes(r"native_group_norm\w*")
def _(make):
    batch, groups, *positions = make.of_rank(max(len(make.shape), 2))
    channels, scene = groups * make.rng.choice([1, 3]), make.scene
    shape = (batch, channels, *positions)
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape) * make.rng.randrange(2))
    # Eager walks any other layout as if it were one of these two.
    x, grad = (
        scene.values(shape, scene.dtype(0)).contiguous(memory_format=layout or torch.contiguous_format)
        for _ in range(2)
    )
    given = {"input": x, "grad_out": grad, "N": batch, "C": channels, "HxW": math.prod(positions), "group": groups}
    given |= {name: scene.values((channels,), scene.dtype(2)) for name in ("weight", "bias")}
    return given | {name: scene.values((batch, groups), scene.dtype(2)) for name in ("mean", "rstd")}


@makes("roll")
def _(make):
    dims = make.rng.sample(range(len(make.shape)), make.rng.randint(0, min(len(make.shape), 2)))
    given = {"shifts": [make.rng.randint(-7, 7) for _ in dims or [0]], "dims": dims}
    return make.typically({"shifts": [1], "dims": [0]}, given)


@makes("repeat")
def _(make):
    return {"repeats": make.rng.choices([1, 2, 3], k=len(make.scene.shape) + make.rng.randrange(2))}


@makes(r"(reflection|replication)_pad\w+")
def _(make):
    spatial = int(re.search(r"\d", make.name)[0])
    shape = make.of_rank(spatial + make.rng.randint(1, 2))
    excess = make.now_and_then("backward" not in make.name, 0)  # Eager's backward does not check its margins.
    pads = [[make.rng.randrange(min(size, 3) + excess) for _ in range(2)] for size in shape[-spatial:]]
    pads = make.typically([[min(size - 1, 2)] * 2 for size in shape[-spatial:]], pads)
    padded = (*shape[:-spatial], *[size + sum(pair) for size, pair in zip(shape[-spatial:], pads, strict=True)])
    padding = [each for pair in reversed(pads) for each in pair]
    x = make.tensor(0, shape)
    is_misread = len(shape) == 4 and spatial == 3  # Eager's backward writes beyond one that looks channels-last.
    return {"self": x.contiguous() if is_misread else x, "grad_output": make.tensor(1, padded), "padding": padding}


@makes(r"_?upsample_nearest\w+")
def _(make):
    spatial = int(re.search(r"\d", make.name)[0])
    shape, factor = make.of_rank(spatial + 2), make.now_and_then(1.5, make.typically(2.0, make.rng.choice([2.0, 3.0])))
    sizes = [int(size * factor) for size in shape[2:]]
    given = dict.fromkeys(("scales", "scales_d", "scales_h", "scales_w"), make.rng.choice([None, factor]))
    given |= {"self": make.tensor(0, shape), "grad_output": make.tensor(0, (*shape[:2], *sizes))}
    return given | {"output_size": sizes, "input_size": shape}
