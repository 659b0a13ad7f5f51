"""Count the host's waits and the device's memory, on the simulated device and on real ones."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from support import DEVICE

IS_SIMULATED = DEVICE == "sim"
if IS_SIMULATED:
    import simdevice
HOME = torch.device(DEVICE, 0)
simulated = pytest.mark.skipif(not IS_SIMULATED, reason="only the simulated device can show this")


@contextmanager
def counting_waits():
    """Gives a function that tells how often the host has waited so far."""
    if IS_SIMULATED:
        yield simdevice.syncs.total
        return
    if DEVICE != "cuda":
        pytest.skip(f"{DEVICE} does not report the host's waits")
    with warnings.catch_warnings(record=True, action="always") as said:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(each.message) for each in said)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def live():
    if IS_SIMULATED:
        return simdevice.memory["live"]
    if not hasattr(torch.get_device_module(DEVICE), "max_memory_allocated"):
        pytest.skip(f"{DEVICE} keeps no record of its memory")
    return torch.get_device_module(DEVICE).memory_allocated()


def peak_of(function):
    """The most bytes that were added while `function` ran."""
    before, module = live(), torch.get_device_module(DEVICE)
    if IS_SIMULATED:
        simdevice.memory["peak"] = before
    else:
        module.reset_peak_memory_stats()
    function()
    return (simdevice.memory["peak"] if IS_SIMULATED else module.max_memory_allocated()) - before


@contextmanager
def lacking(*things):
    """In this block the simulated device has none of these operators and types."""
    simdevice.refused.update(things)
    try:
        yield
    finally:
        simdevice.refused.clear()
