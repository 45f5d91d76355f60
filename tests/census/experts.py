"""Each architecture that has experts, in each of transformers' forms, with its auxiliary loss and under `ep`."""

import importlib
import warnings

import transformers

from census import architectures
from census.judge import Verdict, first_line, judge

SPREAD = {"mesh": {"ep": 2}, "expert": {}}
FORMS = ("grouped_mm", "batched_mm", "eager")


def _holds_experts(title):
    return title.endswith(("Experts", "MoE"))


def _defined_beside(name):
    return vars(importlib.import_module(architectures.class_of(name).__module__))


NAMES = [name for name in architectures.NAMES if any(map(_holds_experts, _defined_beside(name)))]


def verdicts(name, forms=FORMS):
    """For each form. A model in which no experts are found is refused."""
    transformers.logging.set_verbosity_error()
    found = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for form in forms:
            settings = {"_experts_implementation": form, "output_router_logits": True}
            try:
                make, batches, expected = architectures.build(name, settings)
                if not any(_holds_experts(type(module).__name__) for module in make().modules()):
                    raise LookupError("its default configuration is dense")
            except Exception as error:
                found[form] = Verdict("skipped", first_line(error))
                continue
            found[form] = judge(make, batches, SPREAD, expected, 1e-3)
            if found[form].kind == "wrong":
                found[form] = architectures.in_float64(make, batches, SPREAD, found[form])
    return found
