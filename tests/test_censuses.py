"""A seeded handful of each census. `make census-architectures` and its like run them all."""

import random

import pytest
from census import architectures, operators, zoo

DRAW = random.Random(0)


@pytest.mark.parametrize("name", ["causal:qwen3_moe", *DRAW.sample(["masked:bert", "seq2seq:bart", "image:swin"], 1)])
def test_an_architecture_equals_one_process_and_gathers_nothing(name):
    verdicts = architectures.verdicts(name, ["data parallel", "pipeline"])
    assert {verdict.kind for verdict in verdicts.values()} == {"equal"}, verdicts


@pytest.mark.parametrize("name", [*DRAW.sample(operators.NAMES, 10), "index_fill", "fft.ifft"])
def test_an_operator_equals_one_process(name):
    (verdict,) = operators.verdicts(name).values()
    assert verdict.kind in ("equal", "skipped"), verdict


@pytest.mark.parametrize("name", ["llava", "opt_with_layer_drop", "packed_lstm"])
def test_an_irregular_model_equals_one_process(name):
    (verdict,) = zoo.verdicts(name, ["stage 3"]).values()
    assert verdict.kind in ("equal", "gathered"), verdict
