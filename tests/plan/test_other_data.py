"""An accepted change of the data changes nothing else."""

import pytest

import raysample as rs
from raysample.plan.timeline import UnknownPastError
from tests.helpers import loaders, take


def mix_of(a, **arguments):
    return rs.Plan(rs.Mix({"a": a, "b": range(200)}, **arguments), 10)


def resumed(plan, loader, accept):
    return loaders(plan, 1, loader.state_dict(), accept=accept)[0]


@pytest.mark.parametrize("arguments", [{}, {"temperature": 1.0}])
def test_weights_by_size_follow_a_length_unless_the_loop_has_set_its_own(arguments):
    loader, grown = rs.Loader(mix_of(range(200))), mix_of(range(600), **arguments)
    take(loader, 3)
    assert resumed(grown, loader, "length").plan.shares(3) == {"a": 0.75, "b": 0.25}
    loader.set_weights({"a": 1, "b": 0})
    for step in (3, 4):  # While the change is pending, and once it holds.
        assert resumed(grown, loader, "length").plan.shares(step) == {"a": 1, "b": 0}
        take(loader, 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [({"weights": {"a": 9, "b": 1}}, {"weights": {"a": 1, "b": 9}}), ({"temperature": 2}, {"temperature": 3})],
)
def test_accepting_a_length_does_not_accept_other_weights(old, new):
    with pytest.raises(ValueError, match=r"accept=\['weights'\]"):
        resumed(mix_of(range(201), **new), rs.Loader(mix_of(range(200), **old)), "length")


def test_a_weighted_source_keeps_its_place_among_its_draws():
    old, new = (mix_of(rs.Weighted(range(n), [1] * n, draws=10), weights={"a": 1, "b": 0}) for n in (100, 20))
    loader = rs.Loader(old)
    take(loader, 9)
    assert sorted(resumed(new, loader, ["length", "order"]).plan.batch(9).draw) == list(range(90, 100))


def test_the_steps_before_new_lanes_are_not_looked_up_under_them():
    loader = rs.Loader(mix_of(range(200)))
    take(loader, 3)
    wider = rs.Plan(rs.Mix({"a": range(200), "b": range(200), "c": rs.BlockShuffle(range(200))}), 10)
    with pytest.raises(UnknownPastError, match=r"differs in \['sources'\]"):
        resumed(wider, loader, "sources").plan.batch(1)
