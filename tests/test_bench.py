"""The benchmark's arithmetic, and that it compares like with like. No timing is asserted."""

from dataclasses import replace

import pytest
import torch

from benchmarks import loops, workloads
from benchmarks.figures import Spread, Target, interleaved, paired, table
from benchmarks.freshness import lags
from benchmarks.importing import HEAVY, import_once
from benchmarks.resuming import resumed
from benchmarks.setting import Setting
from benchmarks.stopwatch import timed
from benchmarks.watching import Encoder, Recurrent, metered
from nbtrain.testing import same_weights


def test_ratios_are_taken_round_by_round():
    assert paired([1, 40, 9, 4, 50], [1, 20, 3, 1, 10]) == Spread(3, 2, 4)
    assert paired([2, 10, 3], [1, 5, 30]).median == 2  # the ratio of the medians is 0.6
    assert f"{Spread.of([0.5]):.1f}" == "0.5 (0.5 to 0.5)"
    with pytest.raises(ValueError, match="shorter"):
        paired([1, 2], [1])


def test_a_step_s_lag_lasts_until_a_tab_has_reached_it():
    recorded, shown = [(1, 10), (2, 11), (3, 12), (4, 13)], [(2, 11.5), (1, 12), (2, 12.5), (99, 20)]
    assert lags(recorded, shown).tolist() == [1.5, 0.5, 8, 7]


def test_rounds_alternate():
    ticks = iter(range(6))
    assert interleaved({"a": ticks.__next__, "b": ticks.__next__}, 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_a_miss_is_not_rounded_away():
    verdicts = [Target.at_most("x", 1.02, Spread(median, 1.0, 1.1)).verdict for median in (1.02, 1.0201)]
    assert verdicts == ["met", "**missed**"]
    assert table(["a", "b"], [["1", "2"]]) == "| a | b |\n| --- | --- |\n| 1 | 2 |"


@pytest.mark.parametrize("steps", [20, 47, 200])
@pytest.mark.parametrize(("trials", "share"), [(0, 1), (3, 0.3), (30, 1)])
def test_the_fixed_cost_is_told_from_the_steps(steps, trials, share):
    optimizer, clock = torch.optim.SGD([torch.ones(1, requires_grad=True)]), [0.0]

    def train():
        for seconds in [100] * trials + [50] + [2] * (steps - 1):  # a preflight, then a slow first step
            clock[0] += seconds
            optimizer.step()
        clock[0] += 7

    def plain():
        while True:
            clock[0] += 8
            yield optimizer.step()

    cost = timed(train, steps, plain(), lambda: clock[0], share)
    assert (cost.step, cost.ratio, cost.fixed) == (2, 0.25, 100 * trials + 48 + 7)
    assert cost.total == cost.fixed + 2 * steps
    with pytest.raises(RuntimeError, match="steps, not 1000"):
        timed(train, 1000, plain(), lambda: clock[0])


@pytest.mark.parametrize("workload", [workloads.MLP_64, workloads.CNN, workloads.TRANSFORMER], ids=lambda w: w.name)
def test_the_loops_do_the_same_work(workload):
    small = replace(workload, batches=3, batch_size=8)

    def trained(loop, data, **options):
        model = small.model()
        loop(model, data, 2, "cpu", **options)
        return model

    ready = small.ready_made("cpu")
    assert same_weights(trained(loops.plain, ready), trained(loops.like_for_like, ready))
    assert same_weights(trained(loops.plain, ready), trained(loops.guarded, ready))
    assert same_weights(trained(loops.plain, small.loader(), fused=True), trained(loops.default, small.loader()))
    assert not same_weights(trained(loops.plain, ready), small.model())


def test_no_skipped_sample_is_loaded():
    assert resumed(Setting(), batches=12, done=10, workers=0)[1] == 0


def test_only_a_step_that_carries_state_is_watched():
    plain, carrying = (metered(Setting(), model, 8, steps=7).calls for model in (Encoder(8, 1), Recurrent(8)))
    assert plain["start"] and plain["end"] and (plain["steps"], carrying["steps"]) == (0, 5)


def test_importing_the_trainer_brings_nothing_heavy():
    _, modules = import_once()
    unwanted = {*HEAVY, "IPython", "PIL", "pandas", "torch._dynamo", "torch.distributed.fsdp"}
    assert "nbtrain.fit.trainer" in modules and not unwanted & {*modules}
