from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.errors import UsageError
from trl_ext.slateq import best_slate
from trl_ext.slateq.slates import METHODS

ONE, ZERO = torch.ones(1), torch.zeros(1)
weight = st.sampled_from([0.0, 1.0, 1e-6, 1e9]) | st.floats(0.01, 10)
q_value = st.sampled_from([0.0, 1.0]) | st.floats(-100, 100)


def plain_value(slate, weights, q_values, null_weight, null_q, seen):
    placed = [(weights[item] * share, q_values[item]) for item, share in zip(slate, seen, strict=True)]
    return (null_weight * null_q + sum(w * q for w, q in placed)) / (null_weight + sum(w for w, _ in placed))


@st.composite
def problems(draw):
    count = draw(st.integers(1, 6))
    size = draw(st.integers(1, min(count, 4)))
    numbers = [draw(st.lists(kind, min_size=count, max_size=count)) for kind in (weight, q_value)]
    seen = draw(st.just([1.0] * size) | st.lists(st.floats(0.05, 2), min_size=size, max_size=size))
    return *numbers, draw(st.floats(0.01, 10)), draw(q_value), seen


def solve(problem, method):
    weights, q_values, null_weight, null_q, seen = (torch.tensor([part], dtype=torch.float64) for part in problem)
    slate, value = best_slate(weights, q_values, seen.shape[1], null_weight, null_q, method, position_weights=seen)
    return slate[0].tolist(), value.item()


@pytest.mark.parametrize(
    ("method", "items", "value"), [("exact", {1, 2}, 2 / 3), ("top_k", {0}, 0.65), ("greedy", {0}, 0.65)]
)
def test_only_the_exact_optimizer_leaves_out_the_popular_item(method, items, value):
    slate, found = best_slate(torch.tensor([[2.0, 1, 1]]), torch.tensor([[0.8, 1, 1]]), 2, ONE, ZERO, method)
    assert items <= set(slate[0].tolist())
    assert found.item() == pytest.approx(value)


@given(problems())
def test_exact_equals_brute_force(problem):
    best = max(plain_value(slate, *problem) for slate in permutations(range(len(problem[0])), len(problem[4])))
    assert solve(problem, "exact")[1] == pytest.approx(best, abs=1e-9)


@given(problems(), st.sampled_from(METHODS))
def test_the_value_is_that_of_the_returned_distinct_items(problem, method):
    slate, value = solve(problem, method)
    assert len(set(slate)) == len(problem[4])
    assert value == pytest.approx(plain_value(slate, *problem), abs=1e-9)


def test_a_masked_batch_equals_brute_force_row_by_row():
    torch.manual_seed(0)
    weights, q_values, null_q = torch.randn(200, 7).exp(), torch.randn(200, 7), torch.randn(200)
    mask = (torch.arange(7) < torch.randint(3, 8, (200, 1))).flip(1)
    _, values = best_slate(weights.where(mask, torch.nan), q_values, 3, torch.ones(200), null_q, mask=mask)
    for row, value in enumerate(values):
        problem = weights[row].tolist(), q_values[row].tolist(), 1.0, null_q[row].item(), [1] * 3
        slates = permutations(mask[row].nonzero()[:, 0].tolist(), 3)
        assert value.item() == pytest.approx(max(plain_value(slate, *problem) for slate in slates), abs=1e-5)


def test_greedy_adds_the_item_that_raises_the_value_most():
    # Top-k takes the heavy item 0. Greedy takes item 1 (2.5), and then item 2 (8/3) over item 0 (25/12).
    arguments = torch.tensor([[10.0, 1, 1]]), torch.tensor([[2.0, 5, 3]]), 2, ONE, ZERO
    assert best_slate(*arguments, "greedy")[0].tolist() == [[1, 2]]
    assert best_slate(*arguments, "top_k")[0].tolist() == [[0, 1]]


@pytest.mark.parametrize("method", METHODS)
def test_equal_items_keep_their_order(method):
    assert best_slate(torch.ones(1, 10), torch.ones(1, 10), 10, ONE, ZERO, method)[0].tolist() == [list(range(10))]


def test_an_item_so_heavy_that_the_value_rounds_to_its_q_is_still_dropped():
    slate, value = best_slate(torch.tensor([[1e30, 1, 1]]), torch.tensor([[1.0, 5, 0.9]]), 2, ONE, ZERO)
    assert slate.tolist() == [[1, 2]]
    assert value.item() == pytest.approx(5.9 / 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slate_size": 3}, "slate of 3 cannot be filled from 2"),
        ({"mask": torch.tensor([[True, True], [True, False]])}, "row 1, the slate is larger"),
        ({"q_values": torch.tensor([[0, 0], [torch.nan, 0]])}, "row 1, a weight or a q-value is not finite"),
        ({"weights": torch.tensor([[-1.0, 1], [1, 1]])}, "row 0, a weight is negative"),
        ({"null_q": torch.zeros(2, 1)}, r"Pass each as \(2,\)"),
        ({"method": "lp"}, "exact, greedy, top_k"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    good = {"weights": torch.ones(2, 2), "q_values": torch.ones(2, 2), "slate_size": 2}
    with pytest.raises(UsageError, match=message):
        best_slate(**good | {"null_weight": torch.ones(2), "null_q": torch.zeros(2)} | change)
