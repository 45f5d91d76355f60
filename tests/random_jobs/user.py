"""A seeded user: the things that scripts do between steps, done to an Engine and to plain PyTorch alike."""

import contextlib
import copy
import random
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from meshpass import auto
from meshpass.capture.placeholders import Placeholder
from meshpass.testing import simulate
from random_jobs.judge import TOLERANCE, Verdict
from random_jobs.reference import default_dtype

WIDTH = 4
OPTIMIZERS = [
    lambda held: torch.optim.SGD(held, 0.1),
    lambda held: torch.optim.SGD(held, 0.05, momentum=0.9, weight_decay=0.1),
    lambda held: torch.optim.AdamW(held, 0.05, eps=0.1),
    lambda held: torch.optim.RMSprop(held, 0.02, eps=0.1, momentum=0.5, foreach=True),
]
STRATEGIES = [
    (1, {}),
    (2, {}),
    *((2, {"sharding": {"stage": stage}}) for stage in (1, 2, 3)),
    (3, {"sharding": {"stage": 3}}),
    (4, {"sharding": {"stage": 2, "degree": 2}}),
    (2, {"mesh": {"mp": 2}, "annotate": {"first.weight": ["mp", None], "second.weight": [None, "mp"]}}),
    (4, {"mesh": {"dp": 2, "mp": 2}, "annotate": {"first.weight": ["mp", None]}, "sharding": {"stage": 1}}),
    (2, {"mesh": {"pp": 2}, "pipeline": {"split_points": ["second"]}}),
    (4, {"mesh": {"dp": 2, "pp": 2}, "pipeline": {"split_points": ["second"]}, "sharding": {"stage": 1}}),
    (2, {"recompute": {"modules": ["first"]}, "sharding": {"stage": 3}}),
]


class Model(nn.Module):
    """Small, since a user makes many captures. It reads state of each kind, and with `counts` writes some."""

    shift = 0.0

    def __init__(self, counts):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, 3)
        self.register_buffer("mean", torch.zeros(5))
        self.gain, self.options, self.counts, self.calls = 1.0, {"scales": [1.0]}, counts, 0

    def forward(self, x):
        hidden = self.act(self.first(x)) * self.gain
        if self.counts:
            self.calls += 1
            hidden = hidden * (1 + 1 / self.calls)
        output = self.second(hidden - self.mean) * self.options["scales"][0]
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * hidden.detach().mean(0)
        return output + self.shift if self.shift else output


class Plain:
    """One PyTorch process behind the Engine's calls."""

    def __init__(self, model, loss, optimizer, max_norm):
        self.model, self.loss, self.optimizer, self.max_norm = model, loss, optimizer, max_norm

    def step(self, batch):
        self.model.zero_grad()
        (loss := self.loss(self.model(batch[0]), batch[1])).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm or torch.inf)
        self.optimizer.step()
        self.model.zero_grad()
        return loss.detach()

    def evaluate(self, data):
        (x, y), mode = next(data), self.model.training
        with torch.no_grad():
            loss = self.loss(self.model.eval()(x), y).item()
        self.model.train(mode)
        return {"loss": loss}

    def state_dict(self):
        return copy.deepcopy(dict(self.model.state_dict()))

    def gathered(self, optimizer=False):
        return contextlib.nullcontext()

    def save(self, folder):
        torch.save((self.model.state_dict(), self.optimizer.state_dict()), f"{folder}/plain.pt")

    def load(self, folder, load_optimizer=True):
        weights, state = torch.load(f"{folder}/plain.pt")
        self.model.load_state_dict(weights)
        if load_optimizer:
            self.optimizer.load_state_dict(state)


class User:
    """Each method named `do_...` is one action. All draws come from `rng`, so every copy of a user acts alike."""

    def __init__(self, script, is_plain, folder):
        self.script, self.is_plain, self.folder = script, is_plain, folder
        self.rng, self.args = random.Random(f"actions {script.seed}"), SimpleNamespace(beta=0.1, weights=(1.0, 0.5))
        self.record, self.has_saved, self.kept_state = {}, False, None
        self.start(script.strategies[0])

    def start(self, strategy):
        torch.manual_seed(self.rng.randrange(99))
        self.model, self.handles, args = type("Model", (Model,), {})(self.script.counts), [], self.args

        def loss(output, y):
            return F.mse_loss(output, y) * args.weights[0] + args.beta * output.sin().mean()

        self.optimizer = OPTIMIZERS[self.script.optimizer](list(self.model.parameters()))
        job = (self.model, loss, self.optimizer)
        self.engine = (
            Plain(*job, strategy.get("max_grad_norm")) if self.is_plain else auto.Engine(*job, strategy=strategy)
        )

    def note(self, what, value):
        self.record[f"{what} at {len(self.record)}"] = torch.as_tensor(value).detach().clone()

    def batch(self):
        generator = torch.Generator().manual_seed(self.rng.randrange(2**31))
        return tuple(torch.randn(self.script.samples, width, generator=generator) for width in (WIDTH, 3))

    def number(self):
        return self.rng.uniform(0.5, 1.5)

    def weight(self):
        return self.rng.choice(list(self.model.parameters()))

    def or_as_told(self, action):
        """Try it as one process would. If any rank refuses, do what the error says."""
        if self.is_plain:
            return action()
        # Stages refuse different things, so there each rank first tries whether it would.
        if "pipeline" not in self.engine.strategy.to_dict() or all(
            self.engine._world.gather_objects(_would_go(action, self))
        ):
            with _unless_refused():
                return action()
        with self.engine.gathered(optimizer=True):
            return action()

    def do_step(self):
        self.note("loss", self.engine.step(self.batch()))

    def do_evaluate(self):
        self.note("evaluation", self.engine.evaluate(iter([self.batch()]))["loss"])

    def do_read_weights(self):
        for name, tensor in self.engine.state_dict().items():
            self.note(name, tensor)

    def do_change_a_number(self):
        number = self.number()
        self.rng.choice(
            [
                lambda: setattr(self.args, "beta", number),
                lambda: setattr(self.args, "weights", (number, 0.5)),
                lambda: setattr(self.model, "gain", number),
                lambda: setattr(type(self.model), "shift", number),
                lambda: self.model.options["scales"].__setitem__(0, number),
                lambda: setattr(self.model, "options", {"scales": [number]}),
                lambda: setattr(self.model, "calls", round(10 * number)),
            ]
        )()

    def do_change_the_rate(self):
        self.optimizer.param_groups[0]["lr"] *= self.number()

    def do_switch_mode(self):
        self.model.train(not self.model.training)

    def do_swap_a_module(self):
        self.model.act = self.rng.choice([nn.GELU, nn.Softsign, nn.Tanh, lambda: nn.Sequential(nn.SiLU())])()

    def do_add_a_forward_hook(self):
        layer, number = self.rng.choice([self.model.first, self.model.second]), self.number()
        self.handles.append(layer.register_forward_hook(lambda _, args, output: output * number))

    def do_add_an_optimizer_hook(self):
        model, limit, optimizer = self.model, self.number() / 4, self.optimizer

        def clip(*_):
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"] if limit > 0.25 else model.parameters(), limit)

        def project(*_):
            model.second.weight.data.div_(model.second.weight.data.norm())

        register, hook = self.rng.choice(
            [(optimizer.register_step_pre_hook, clip), (optimizer.register_step_post_hook, project)]
        )
        self.handles.append(register(hook))

    def do_remove_a_hook(self):
        if self.handles:
            self.handles.pop(self.rng.randrange(len(self.handles))).remove()

    def do_freeze_or_thaw(self):
        weight = self.rng.choice([self.model.first.weight, self.model.first.bias, self.model.second.bias])
        weight.requires_grad_(not weight.requires_grad)

    def do_edit_a_weight(self):
        position, number = self.rng.randrange(4), self.number()

        def weight():
            return list(self.model.parameters())[position]

        routes = [
            lambda: weight().data.mul_(number),
            lambda: weight().detach().add_(number / 9),
            lambda: setattr(weight(), "data", weight().data * number),
            lambda: nn.init.constant_(weight(), number / 9),
            lambda: self.optimizer.param_groups[0]["params"][position].data.mul_(number),
            lambda: self.model.state_dict()["second.weight"].mul_(number),
            lambda: self.model.load_state_dict({k: t * number for k, t in self.model.state_dict().items()}),
            lambda: setattr(self.model, "mean", self.model.mean + number),
        ]
        self.or_as_told(self.rng.choice(routes))

    def do_edit_inside_gathered(self):
        with self.engine.gathered():
            self.weight().data.mul_(self.number())
            self.note("output", self.model.second(self.model.first(self.batch()[0])))

    def do_keep_the_optimizers_state(self):
        self.kept_state = self.or_as_told(lambda: copy.deepcopy(self.optimizer.state_dict()))
        for position, state in sorted(self.kept_state["state"].items()):
            for key, entry in sorted(state.items()):
                self.note(f"{key} of {position}", entry.double())

    def do_put_the_optimizers_state_back(self):
        if self.kept_state is not None:
            self.optimizer.load_state_dict(copy.deepcopy(self.kept_state))

    def do_reset_the_optimizer(self):
        self.optimizer.state.clear() if self.rng.random() < 0.5 else self.optimizer.state.pop(self.weight(), None)

    def do_save(self):
        self.engine.save(self.folder)
        self.has_saved = True

    def do_load(self):
        if self.has_saved:
            self.engine.load(self.folder, load_optimizer=self.rng.random() < 0.7)

    def do_resume(self):
        self.do_save()
        self.start(self.rng.choice(self.script.strategies))
        self.engine.load(self.folder)


@contextlib.contextmanager
def _unless_refused():
    try:
        yield
    except auto.MeshpassError as error:
        if "engine.gathered(" not in str(error):
            raise


def _would_go(action, user):
    """Whether the action goes through on this rank. It is undone, so that all ranks can then act alike."""
    held = [t for t in (*user.model.parameters(), user.model.mean) if not isinstance(t, Placeholder)]
    before, mean, goes = [tensor.detach().clone() for tensor in held], user.model.mean, False
    with _unless_refused():
        action()
        goes = True
    user.model.mean = mean
    for tensor, values in zip(held, before, strict=True):
        if not torch.equal(tensor, values):
            tensor.detach().copy_(values)
    return goes


ACTIONS = [name for name in vars(User) if name.startswith("do_") and name != "do_step"]


@dataclass(frozen=True)
class Script:
    """What one seed's user does. A resumed run takes any of the `strategies`."""

    seed: int
    ranks: int
    strategies: tuple
    optimizer: int
    samples: int
    counts: bool
    actions: tuple

    def play(self, is_plain, folder):
        torch.set_default_dtype(torch.float64)
        user = User(self, is_plain, folder)
        for action in self.actions:
            getattr(user, action)()
        return user.record


def draw_script(seed):
    """Four steps, with up to three other actions before each and some after the last."""
    rng = random.Random(f"user {seed}")
    ranks, first = rng.choice(STRATEGIES)
    second = rng.choice([strategy for count, strategy in STRATEGIES if count == ranks])
    shared = {"accumulate_steps": rng.choice([1, 1, 2])} | ({"max_grad_norm": 0.5} if rng.random() < 0.2 else {})
    actions = []
    for _ in range(4):
        actions += [*rng.choices(ACTIONS, k=rng.choice([0, 1, 2, 2, 3])), "do_step"]
    actions += ["do_read_weights", "do_keep_the_optimizers_state"]
    job = rng.randrange(len(OPTIMIZERS)), rng.choice([4, 5, 8]), rng.random() < 0.2
    return Script(seed, ranks, (first | shared, second | shared), *job, tuple(actions))


def judge_script(script, real=False):
    """Play a script in plain PyTorch and on simulated or `real` ranks. No error is a refusal: the user obeys them."""
    quiet = warnings.catch_warnings(action="ignore", category=auto.MeshpassWarning)
    with default_dtype(torch.float64), quiet, tempfile.TemporaryDirectory() as folder:
        expected = script.play(True, folder)
        try:
            records = (auto.launch if real else simulate)(script.play, script.ranks, (False, folder))
        except Exception as error:
            return Verdict(
                "fault", f"{type(error).__name__}: {str(error).partition(chr(10))[0]}", traceback.format_exc()
            )
    for rank, record in enumerate(records):
        if list(record) != list(expected):
            return Verdict("fault", "other results", f"Rank {rank} has {list(record)}, not {list(expected)}.")
        for key, value in expected.items():
            if not torch.allclose(record[key].double(), value.double(), TOLERANCE, TOLERANCE):
                return Verdict("fault", "a wrong number", f"On rank {rank}, the {key} is {record[key]}, not {value}.")
    return Verdict("equal")
