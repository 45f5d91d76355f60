"""What stands behind `plan.to_dict`, `plan.explain` and `plan.to_html`."""

from __future__ import annotations

from meshpass.auto import Plan
from meshpass.builtin.explain.facts import Facts, facts_of
from meshpass.builtin.explain.page import page
from meshpass.builtin.explain.tables import tables


def plan_facts(plan: Plan) -> Facts:
    """The plan as plain data."""
    return facts_of(plan.compiled, plan.estimate)


def plan_tables(plan: Plan) -> str:
    """The plan as text."""
    return tables(plan.to_dict())


def plan_page(plan: Plan, title: str) -> str:
    """The plan as one HTML page."""
    return page(plan.to_dict(), plan.estimate, plan.compiled.history.snapshots, title)
