import pytest
import torch
from support import assert_same

import hotgemm


def exact(logits, top_k, score="softmax", renormalize=True, bias=None, groups=None, scale=1.0):
    """One token's ids and weights, from lists."""
    scores = (logits.double().softmax(-1) if score == "softmax" else logits.double().sigmoid()).tolist()
    merits = [each + (0 if bias is None else bias[i].item()) for i, each in enumerate(scores)]
    count, kept = groups or (1, 1)
    size = len(scores) // count
    best = sorted(range(count), key=lambda group: -sum(sorted(merits[group * size : (group + 1) * size])[-2:]))[:kept]
    ids = sorted((i for i in range(len(scores)) if i // size in best), key=lambda i: -merits[i])[:top_k]
    total = sum(scores[i] for i in ids) if renormalize else 1
    return ids, [scores[i] / total * scale for i in ids]


@pytest.mark.parametrize(
    ("experts", "top_k", "settings"),
    [
        (1, 1, {}),
        (8, 2, {"renormalize": False}),
        (60, 4, {"bias": True}),
        (1024, 32, {"scale": 3}),
        (256, 8, {"score": "sigmoid", "bias": True, "groups": (8, 4), "scale": 2.5}),
        (60, 6, {"groups": (3, 1)}),
        (8, 2, {"score": "sigmoid", "groups": (8, 3)}),
    ],
    ids=str,
)
def test_the_choice_and_its_weights(experts, top_k, settings, device, dtype):
    logits = torch.randn(2, 3, experts, device=device).to(dtype)
    if "bias" in settings:
        settings = settings | {"bias": torch.randn(experts, device=device) / 10}
    ids, weights = hotgemm.route(logits, top_k, **settings)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.shape == weights.shape == (2, 3, top_k)
    for row, found_ids, found_weights in zip(*(each.flatten(0, 1) for each in (logits, ids, weights)), strict=True):
        expected_ids, expected_weights = exact(row, top_k, **settings)
        assert found_ids.tolist() == expected_ids
        assert found_weights.tolist() == pytest.approx(expected_weights, rel=1e-5)


@pytest.mark.parametrize("groups", [None, (4, 2)])
def test_a_tie_goes_to_the_lower_id(groups, device):
    logits = torch.zeros(80, device=device)
    logits[45] = 1
    assert hotgemm.route(logits, 4, groups=groups)[0].tolist() == [45, 0, 1, 2]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("settings", [{}, {"score": "sigmoid"}, {"groups": (4, 1)}], ids=str)
def test_ids_are_distinct_whatever_the_logits(settings, value, device):
    logits = torch.full((2, 40), value, device=device)
    logits[1, 7] = 0
    for row in hotgemm.route(logits, 8, **settings)[0].tolist():
        assert len(set(row) & set(range(40))) == 8


def test_any_strides_and_no_tokens(device):
    logits = torch.randn(16, 3, 4, device=device).permute(2, 1, 0)
    for view in (logits, logits[0], logits[:, :2], logits[:1].expand(5, -1, -1), logits[:0]):
        assert_same(hotgemm.route(view, 3), hotgemm.route(view.contiguous(), 3))


def test_the_weights_have_a_gradient(device):
    logits = torch.randn(4, 8, device=device, requires_grad=True)
    upstream = torch.randn(4, 3, device=device)
    found, expected = hotgemm.route(logits, 3)[1], logits.topk(3).values.softmax(-1)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, upstream) for each in (found, expected)))


@pytest.mark.parametrize(
    ("experts", "arguments", "message"),
    [
        (1025, {}, "between 1 and 1024 experts.*1025"),
        (64, {"top_k": 33}, "top_k must be between 1 and 32.*33"),
        (8, {"top_k": 9}, "top_k must be between 1 and 8.*9"),
        (8, {"top_k": 0}, "top_k must be between 1 and 8.*0"),
        (8, {"top_k": 2.0}, "top_k must be an integer.*float"),
        (8, {"top_k": 3, "groups": (4, 1)}, "top_k must be between 1 and 2.*3"),
        (8, {"groups": (3, 1)}, "8 experts do not form 3 equal groups"),
        (8, {"groups": (2, 3)}, r"kept <= count.*\(2, 3\)"),
        (8, {"groups": 2}, r"groups must be \(count, kept\)"),
        (8, {"score": "relu"}, "score must be softmax or sigmoid.*relu"),
        (8, {"bias": 7}, r"bias must have shape \[8\].*\[7\]"),
    ],
    ids=str,
)
def test_a_wrong_call_is_refused(experts, arguments, message, device):
    if "bias" in arguments:
        arguments = {"bias": torch.zeros(arguments["bias"], device=device)}
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        hotgemm.route(torch.zeros(2, experts, device=device), **{"top_k": 2} | arguments)
