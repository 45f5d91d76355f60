"""Random meshes, annotations and plugin sections."""

import math

SCHEDULES = ["FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBV"]
MOST_RANKS = 8


def draw_mesh(rng):
    """Up to three axes in any order. Only annotations use `z`."""
    while True:
        odds = {"dp": 0.75, "mp": 0.4, "pp": 0.3, "z": 0.15}
        axes = [axis for axis in rng.sample(list(odds), len(odds)) if rng.random() < odds[axis]]
        mesh = {axis: rng.choice([2, 2, 2, 2, 2, 2, 3, 3, 4, 1]) for axis in axes}
        if mesh and math.prod(mesh.values()) <= MOST_RANKS:
            return mesh


def with_experts(rng, mesh):
    """Now and then the mesh with an axis `ep`, beside `dp` or in its place."""
    if rng.random() > 0.15:
        return mesh
    size = rng.choice([2, 2, 2, 3])
    if math.prod(mesh.values()) * size <= MOST_RANKS and rng.random() < 0.7:
        return rng.choice([{"ep": size} | mesh, mesh | {"ep": size}])
    return {"ep" if axis == "dp" else axis: count for axis, count in mesh.items()}


def with_context(rng, mesh):
    """Now and then the mesh with an axis `cp`, if there is room for one."""
    size = rng.choice([2, 2, 2, 3, 4])
    if rng.random() > 0.2 or math.prod(mesh.values()) * size > MOST_RANKS:
        return mesh
    return rng.choice([{"cp": size} | mesh, mesh | {"cp": size}])


class Annotator:
    """Writes annotations for one mesh: on values, on calls of blocks, and in the strategy."""

    def __init__(self, rng, mesh, pipelined):
        self.rng, self.mesh, self._pipelined = rng, mesh, pipelined
        self._axes = [axis for axis in mesh if not (pipelined and axis == "pp")]
        self._odds = rng.choice([0, 0, 0.25, 0.6]) if self._axes else 0
        self._places = "pp" in mesh and rng.random() < (0.15 if pipelined else 1)
        ids = f"torch.arange({math.prod(mesh.values())}).view({list(mesh.values())}).tolist()"
        self.preamble = f"\n\nMESH = auto.ProcessMesh({ids}, {list(mesh)})\n"

    def spec(self, shape, stored=False, axes=None):
        """A spec for a tensor of `shape`. The size of an activation's dim 0 varies, so it has no factors."""
        rng = self.rng
        axes = axes or rng.sample(self._axes, rng.randint(1, len(self._axes)))
        if not shape:
            return dict.fromkeys(axes, "Replicate()")
        if rng.random() < 0.25:
            by_dim = {rng.randrange(len(shape)): axis for axis in axes}
            return [by_dim.get(dim) for dim in range(len(shape))]
        shards = [self._shard(shape, dim, stored or dim > 0) for dim in range(len(shape))]
        others = ["Replicate()"] if stored else ["Replicate()", rng.choice(["Partial()", "Partial(avg)"])]
        return {axis: rng.choice(shards if rng.random() < 0.8 else others) for axis in axes}

    def _shard(self, shape, dim, may_factor):
        if may_factor and shape[dim] % 2 == 0 and self.rng.random() < 0.3:
            return f"Shard({dim}, {self.rng.choice(['outer', 'inner'])}=2)"
        return f"Shard({dim})"

    def line(self, shape):
        """Perhaps a line that lays `x` out, escaped as a template."""
        rng, ranks = self.rng, math.prod(self.mesh.values())
        if rng.random() >= self._odds:
            return None
        function = rng.choice(["shard_tensor", "reshard"])
        if not self._pipelined and rng.random() < 0.15:
            mesh = f"auto.ProcessMesh({rng.sample(range(ranks), rng.randint(1, ranks))}, ['w'])"
            line = f"x = auto.{function}(x, {mesh}, {self.spec(shape, axes=['w'])})"
        else:
            line = f"x = auto.{function}(x, None, {self.spec(shape)})"
        return line.replace("{", "{{").replace("}", "}}")

    def placed(self, call, progress):
        """`call`, perhaps on one part of the mesh. Without a pipeline the parts may come in any order."""
        if not self._places:
            return call
        count = self.mesh["pp"]
        index = int(progress * count) if self._pipelined else self.rng.randrange(count)
        return f"auto.shard_op({call}, MESH.select('pp', {index}))"

    def globs(self, model, axes_to_use):
        """The strategy's `annotate` key, which uses each of `axes_to_use`."""
        rng, tensors = self.rng, [*model.named_parameters(), *model.named_buffers()]
        globs = {name: self.spec(t.shape, True) for name, t in tensors if rng.random() < self._odds / 3}
        if rng.random() < self._odds / 2:
            globs["head:linear"] = self.spec((1, 1, 1))
        if rng.random() < self._odds / 2:
            globs["*:linear"] = {rng.choice(self._axes): f"Shard({rng.choice([0, 1, -1])})"}
        if axes_to_use:
            name, tensor = rng.choice([pair for pair in model.named_parameters() if pair[1].dim()])
            globs[name] = {axis: f"Shard({rng.randrange(tensor.dim())})" for axis in axes_to_use}
        return globs


def draw_strategy(rng, annotator, model, pipelined, amp):
    """Core keys and the sections of a random set of plugins."""
    mesh, blocks = annotator.mesh, len(model.blocks)
    strategy = {"mesh": mesh, "accumulate_steps": rng.choice([1, 1, 1, 2, 2, 3, 4])}
    if rng.random() < 0.4:
        strategy["max_grad_norm"] = rng.choice([0.1, 1.0])
    if blocked := [name for name in ("overlap", "reshard") if rng.random() < 0.25]:
        strategy["plugins"] = blocked
    if "overlap" not in blocked and rng.random() < 0.4:
        strategy["overlap"] = {"bucket_size": rng.choice([16, 200, 1000])}
    if "dp" in mesh and rng.random() < 0.5:
        degrees = [degree for degree in range(1, mesh["dp"] + 1) if mesh["dp"] % degree == 0]
        strategy["sharding"] = {"stage": rng.randint(1, 3), "degree": rng.choice([None, None, *degrees])}
    if "mp" in mesh and rng.random() < 0.75:
        strategy["mpu"] = {"sequence_parallel": rng.random() < 0.4, "exclude": rng.choice([[], [], [], ["blocks.0"]])}
    if pipelined:
        strategy["pipeline"] = _pipeline(rng, mesh["pp"], blocks)
    if rng.random() < 0.25:
        modules = rng.choice([["blocks.*"], ["blocks.*"], [f"blocks.{rng.randrange(blocks)}"], ["blocks.0", "head"]])
        strategy["recompute"] = {"modules": modules, "mode": rng.choice(["full", "selective"])}
    if "ep" in mesh:
        strategy["expert"] = {}
        if "sharding" not in strategy and rng.random() < 0.3:
            strategy["sharding"] = {"stage": rng.randint(1, 3)}
    if "cp" in mesh:
        strategy["context"] = {"mode": rng.choice(["auto", "heads", "gather", "ring", "ring"])}
        if "sharding" not in strategy and rng.random() < 0.3:
            strategy["sharding"] = {"stage": rng.randint(1, 3)}
    if amp:
        strategy["amp"] = _amp(rng)
    unused = [axis for axis in mesh if axis == "z" or (axis == "mp" and "mpu" not in strategy)]
    if globs := annotator.globs(model, unused):
        strategy["annotate"] = globs
    return strategy


def left_to_planner(rng, strategy, annotated):
    """`strategy` less some of what a planner can choose. Annotations need their mesh, as some sections do."""
    kept = {"max_grad_norm", "rng", "amp", "plugins", "overlap"}
    kept |= {key for key in ("accumulate_steps", "recompute") if rng.random() < 0.3}
    if annotated or rng.random() < 0.3:
        kept |= {"mesh", "pipeline", "expert", "context"}
        kept |= {key for key in ("sharding", "mpu", "annotate") if rng.random() < 0.5}
    section = {"cluster": "h100", "compiles": rng.randint(1, 3)}
    if rng.random() < 0.5:
        section["memory_limit"] = rng.choice([4, 8, 16, 32]) * 1024
    if rng.random() < 0.15:
        section |= {"tune": True, "tune_candidates": 2, "tune_steps": 1}
    return {key: value for key, value in strategy.items() if key in kept} | {"planner": section}


def _pipeline(rng, ranks, blocks):
    schedule = rng.choice(SCHEDULES if 2 * ranks <= blocks + 1 else [s for s in SCHEDULES if "V" not in s])
    section, stages = {"schedule_mode": schedule}, ranks * (2 if "V" in schedule else 1)
    starts = [*(f"blocks.{i}" for i in range(1, blocks)), "head"]
    if rng.random() < 0.25 and stages - 1 <= len(starts):
        section["split_points"] = sorted(rng.sample(starts, stages - 1))
    return section


def _amp(rng):
    section = {"dtype": rng.choice(["bfloat16", "float16"]), "level": rng.choice(["o1", "o2", "o3"])}
    options = {"use_master_grad": True, "custom_black_modules": ["blocks.0"], "custom_white_list": ["softmax", "add"]}
    section |= {key: value for key, value in options.items() if rng.random() < 0.25}
    # A scale that these small models never overflow with.
    return section | ({"init_loss_scaling": 16.0} if section["dtype"] == "float16" else {})
