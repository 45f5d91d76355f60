"""Dropping dead rows, against plain PyTorch."""

import pytest
import torch
from padded_models import ATTENTIONS, LOSSES, WIDTH, Model, job, padded_batch
from torch.utils._python_dispatch import TorchDispatchMode

import meshpass_unpad
from meshpass import auto
from meshpass.testing import assert_equals_reference, only_plugins, simulate
from meshpass_unpad import attention, segments

ASKED = {"unpad": {}}
WITHOUT_KERNEL = ("added", "filled", "biased", "triangle")


@pytest.fixture(autouse=True)
def alone():
    with only_plugins(unpad=meshpass_unpad):
        yield


def unpacked_products(plan):
    return [op.origin.module for op in plan.global_program.find("aten.linear") if "ragged" not in str(op.result.shape)]


class Rows(TorchDispatchMode):
    """Notes the rows of each product that has `columns` results."""

    def __init__(self, columns):
        super().__init__()
        self.columns, self.rows = columns, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.addmm.default and result.shape[1] == self.columns:
            self.rows.append(len(result))
        return result


def rows_computed(batch, strategy=ASKED, columns=12, **settings):
    engine = auto.Engine(*job(**settings)(), strategy=strategy)
    engine.step(batch)
    with Rows(columns) as seen:
        engine.step(batch)
    return seen.rows


@pytest.mark.parametrize("form", ATTENTIONS)
def test_each_attention_with_padding_on_either_side(form):
    batches = [padded_batch(seed, 5, side=side) for seed, side in enumerate(("right", "left", "left"))]
    plan = assert_equals_reference(job(form), batches, ASKED, ranks=2)
    assert not unpacked_products(plan)
    assert len(plan.global_program.find("meshpass_unpad.attend")) == (0 if form in WITHOUT_KERNEL else 2)


def test_a_mask_of_positions_alone_spares_the_rows_after_the_last_label():
    batch = padded_batch(3)
    assert rows_computed(batch, attention="triangle")[0] == batch["mask"].sum() - len(batch["mask"])


@pytest.mark.parametrize("loss", LOSSES[1:])
def test_each_loss(loss):
    batches = [padded_batch(0), padded_batch(1, side="left")]
    plan = assert_equals_reference(job("both ways", loss, layers=1), batches, ASKED, ranks=1)
    assert unpacked_products(plan) == ["head"] * (loss in ("first", "last", "mean"))


@pytest.mark.sweep
def test_an_encoder_and_a_decoder_whose_lengths_vary():
    batches = [padded_batch(seed, 6, length) for seed, length in enumerate((7, 9, 6))]
    plan = assert_equals_reference(job(has_encoder=True, layers=1), batches, ASKED | {"accumulate_steps": 2}, ranks=2)
    assert not unpacked_products(plan)


@pytest.mark.parametrize(
    "settings",
    [("window",), *(pytest.param(one, marks=pytest.mark.sweep) for one in zip(ATTENTIONS, LOSSES[1:], strict=True))],
)
def test_new_lengths_compile_nothing(settings):
    engine, plans = auto.Engine(*job(*settings, layers=1)(), strategy=ASKED), set()
    for length in (7, 9, 6, 11):
        engine.step(padded_batch(length, length=length))
        plans.add(engine._stepper.last_plan)
    assert len(plans) == 2, engine._stepper._maker.why_static


def test_layers_compute_the_real_rows_and_the_last_only_the_labelled_ones():
    batch = padded_batch(3)
    batch["targets"][0, 1] = 1
    assert rows_computed(batch) == [batch["mask"].sum(), (batch["targets"][:, 1:] != -100).sum()]


def test_ranks_without_labels_or_samples():
    batches = [padded_batch(0, samples=3), padded_batch(1, samples=3)]
    batches[0]["targets"][1:] = -100
    batches[1]["mask"][0] = 0
    assert_equals_reference(job(layers=1), batches, {"unpad": {"balance": False}}, ranks=4)


def test_samples_are_dealt_by_their_live_rows():
    batch = padded_batch(0, length=9)
    batch["mask"] = (torch.arange(9) < torch.tensor([[9], [8], [3], [2]])).long()
    batch["targets"] = batch["ids"].masked_fill(batch["mask"] == 0, -100)

    def first_layer(balance):
        return [rows[0] for rows in simulate(rows_computed, 2, (batch, {"unpad": {"balance": balance}}))]

    assert (first_layer(True), first_layer(False)) == ([11, 11], [17, 5])


class Using(Model):
    def __init__(self, use):
        super().__init__(layers=1)
        self.use = use

    def hidden(self, *inputs):
        return self.use(super().hidden(*inputs))


def using(use):
    def make():
        model = Using(use).double()
        return model, None, torch.optim.SGD(model.parameters(), 0.1)

    return make


def test_samples_keep_their_places_if_the_model_tells_them_apart():
    make = using(lambda x: x * torch.arange(1, len(x) + 1)[:, None, None])
    assert_equals_reference(make, [padded_batch(seed, 6) for seed in range(2)], ASKED, ranks=2)


def test_it_steps_aside_where_padding_is_used_after_all():
    plan = assert_equals_reference(using(lambda x: x + x.cumsum(1).flip(1)), [padded_batch(0)], ASKED, ranks=2)
    assert "blocks.0.up" in unpacked_products(plan) and "head" not in unpacked_products(plan)
    assert "unpad keeps all rows ahead of aten.flip" in str(plan)


def test_a_fetched_value_has_all_its_rows():
    make, batch = using(lambda x: (auto.fetch(x, "hidden"), x)[1]), padded_batch(0)

    def fetched(strategy):
        torch.manual_seed(0)
        engine = auto.Engine(*make(), strategy=strategy)
        engine.step(batch)
        return engine.logs["hidden"]

    torch.testing.assert_close(simulate(fetched, 2, (ASKED,))[0], fetched({"unpad": False}))
    assert fetched(ASKED).shape == (4, 7, WIDTH)


def test_by_default_it_waits_for_a_sign_of_padding():
    def summary(batch):
        return str(auto.Engine(*job("no mask")()).plan(batch))

    batch = padded_batch(0, samples=2048)
    assert "of the arithmetic skips padding" in summary(batch)
    assert "nothing shows that batches have padding" in summary(batch | {"targets": batch["ids"]})
    assert "arithmetic" not in summary(padded_batch(0))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


class WithFunctions(Model):
    def __init__(self, head):
        super().__init__(layers=1)
        self.how, down = head, self.blocks[0].down
        down.forward = lambda x: Product.apply(x, down.weight) + down.bias

    def forward(self, targets, **inputs):
        x, counted = self.hidden(**inputs), targets != -100
        if self.how == "picked":
            return torch.nn.functional.cross_entropy(self.head(x[counted]), targets[counted])
        return torch.nn.functional.cross_entropy(Product.apply(x.flatten(0, 1), self.head.weight), targets.flatten())


@pytest.mark.parametrize(("head", "ranks"), [("function", 2), ("picked", 1)])
def test_functions_and_heads_that_pick_their_rows(head, ranks):
    def make():
        model = WithFunctions(head).double()
        return model, None, torch.optim.SGD(model.parameters(), 0.1)

    plan = assert_equals_reference(make, [padded_batch(0), padded_batch(1)], ASKED, ranks=ranks)
    assert "skips padding" in str(auto.Engine(*make(), strategy=ASKED).plan(padded_batch(0, 6), cluster="h100"))
    functions = [op for op in plan.global_program.find("function") if op["call"].body is None]
    assert not unpacked_products(plan) and all("ragged" in str(op.result.shape) for op in functions)


@pytest.mark.parametrize("form", ["added", "filled"])
def test_masked_scores_of_one_sample_stay_masked(form):
    assert_equals_reference(job(form, layers=1), [padded_batch(804, 1, 8)], ASKED, ranks=1)


@pytest.mark.parametrize("is_causal", [True, False])
def test_the_calls_of_cudas_kernels_fit_their_schemas(monkeypatch, is_causal):
    """On meta tensors that pass for CUDA's: one flash call for plain segments, and the efficient kernel for a mask."""
    flags = torch.ones(12, dtype=torch.bool)
    mask = torch.ones(2, 6, 6, dtype=torch.bool).tril() if is_causal else torch.rand(2, 6, 6) < 0.7
    table, ends, cells = segments.find_segments(mask.flatten(), [6, 6], flags, flags, 6, 6, False)
    query, key = (torch.empty(1, heads, 12, 8, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    with torch.profiler.profile() as profile:
        plan = table, ends.to("meta"), cells.to("meta"), 0.3
        result, log_sums = attention.forward(query, key, key, *plan)
        gradients = attention.backward(result, query, key, key, result, log_sums, *plan)
    made, declared = (result, log_sums, *gradients), (*attention.allocate_results(query), query, key, key)
    assert [one.shape for one in made] == [one.shape for one in declared]
    assert ("aten::_flash_attention_backward" in {event.name for event in profile.events()}) == is_causal


def test_micro_batches_that_are_averaged_keep_their_samples():
    make = using(lambda x: x / x.detach().square().mean())

    def losses(strategy):
        torch.manual_seed(0)
        engine = auto.Engine(*make(), strategy=strategy | {"accumulate_steps": 2})
        with pytest.warns(auto.MeshpassWarning, match="averaged"):
            return [engine.step(padded_batch(seed, 6)) for seed in range(2)]

    torch.testing.assert_close(losses(ASKED), losses({"unpad": False}))


def test_packed_rows_stay_on_their_mesh():
    def make():
        model, loss, optimizer = job(layers=1)()
        auto.shard_tensor(model.blocks[0].down.weight, auto.ProcessMesh([1], ["part"]), [None, None])
        return model, loss, optimizer

    assert_equals_reference(make, [padded_batch(0)], ASKED, ranks=2)
