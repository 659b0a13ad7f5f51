"""The tensor checks, on every kind of tensor."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from nbtrain.checks import check_inf, check_nan, check_tensor, count_nonfinite, summarize

NAN, INF = math.nan, math.inf
WITH_INF = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2]
WITH_INF += [torch.complex64, torch.complex128]
NAN_ONLY = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def verdicts(tensor):
    return check_nan(tensor), check_inf(tensor), check_tensor(tensor)


@pytest.mark.parametrize("dtype", WITH_INF + NAN_ONLY, ids=str)
def test_every_float_type(dtype):
    assert verdicts(torch.tensor([1.0, 2.0]).to(dtype)) == (False, False, False)
    assert verdicts(torch.empty(0, 3).to(dtype)) == (False, False, False)
    assert verdicts(torch.tensor(NAN).to(dtype)) == (True, False, True)
    assert "1 NaN" in summarize(torch.tensor([1, NAN]).to(dtype))
    if dtype in WITH_INF:
        assert verdicts(torch.tensor([INF, -INF]).to(dtype)) == (False, True, True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        torch.nn.Parameter,
        torch.Tensor.t,
        lambda values: torch.nested.nested_tensor(list(values), layout=torch.jagged),
        lambda values: pack_sequence(list(values)),
        lambda values: torch.complex(torch.zeros(2, 2), values).conj(),
        lambda values: values.numpy()[::-1],
        lambda values: values.numpy().astype(">f2"),
        lambda values: values.numpy().astype(object),
        lambda values: np.broadcast_to(values.numpy(), (1, 2, 2)),
        torch.Tensor.tolist,
    ],
)
def test_other_forms(convert):
    assert verdicts(convert(torch.tensor([[0.0, 1], [0, 2]]))) == (False, False, False)
    with pytest.raises(ValueError, match=r"2 non-finite values \(50.00%\)"):
        check_tensor(convert(torch.tensor([[0, NAN], [0, INF]])), raise_exception=True)


@pytest.mark.parametrize(
    "clean",
    [torch.arange(3), torch.ones(2).bool(), np.arange(3), np.array(["a"]), np.empty((0, 2)), 1, 1.5, None, [], {}],
    ids=repr,
)
def test_what_cannot_be_bad_is_clean(clean):
    assert verdicts(clean) == (False, False, False)
    assert "\n" not in summarize(clean)


def test_tensors_without_values():
    assert not check_tensor([torch.empty(2, device="meta"), torch.nn.LazyLinear(2).weight])
    assert summarize(torch.empty(2, device="meta")) == "float32[2] on meta"


def test_what_holds_no_tensor_is_refused():
    model = torch.nn.Linear(1, 1)
    for wrong in (model, model.parameters(), "text"):
        with pytest.raises(TypeError, match="state_dict"):
            check_nan(wrong)


def test_the_warning_goes_to_the_named_logger(caplog):
    assert check_inf(torch.tensor([1, INF, 3]), name="mine") is True
    assert check_nan(torch.tensor([NAN, 0]), "{abs_num} {rel_num} {layer} 100%", "mine", layer="fc") is True
    assert [(record.name, record.levelname) for record in caplog.records] == [("mine", "WARNING")] * 2
    assert "1 infinite value (33.33%)" in caplog.messages[0] and caplog.messages[1] == "1 0.5 fc 100%"
    with pytest.raises(ValueError, match="asks for 'layer'"):
        check_nan(NAN, "{layer}")


@pytest.mark.parametrize("level", [logging.DEBUG, logging.WARNING, logging.CRITICAL])
def test_every_logging_level(caplog, level):
    caplog.set_level(level, "quiet")
    assert check_nan(torch.tensor([NAN]), name="quiet") is True
    with pytest.raises(ValueError):
        check_nan(torch.tensor([NAN]), name="quiet", raise_exception=True)


def test_the_path_to_each_bad_leaf(caplog):
    @dataclass
    class Sample:
        parts: dict

    check_tensor([torch.ones(2), Sample({"a": np.array([NAN]), "b": (0, torch.tensor(INF))})])
    assert "[1].parts['a']" in caplog.text and "[1].parts['b'][1]" in caplog.text and "in [0]" not in caplog.text


class Traffic(TorchDispatchMode):
    read = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.sum.default:
            self.read += args[0].numel()
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_clean_tensor_costs_one_pass_and_no_copy(dtype):
    tensor = torch.full((2, 1024, 1024), 100.0).to(dtype).transpose(1, 2)
    with Traffic() as traffic:
        assert not check_tensor(tensor)
    assert traffic.read == tensor.numel() and traffic.largest <= tensor.numel() / 8


def test_counts_and_statistics_span_the_pieces():
    values = torch.arange(600_000.0).view(2, -1)
    values[0, 5], values[1, -1], values[1, 0] = NAN, NAN, -INF
    finite = values[values.isfinite()].double()
    for form in (values, values.numpy()):
        assert count_nonfinite(form) == (2, 1)
        assert f"[0, 6e+05], mean {finite.mean():.3g}, std {finite.std():.3g}, 2 NaN, 1 inf" in summarize(form)
    assert summarize(torch.tensor([0.0, 4]).to_sparse()) == "sparse float32[2] on cpu, range [0, 4], mean 2, std 2"
