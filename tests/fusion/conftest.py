from collections import Counter

import pytest
import torch

from speed_strategy import ops
from speed_strategy.fusion import norms, sizes
from speed_strategy.ops import rotation


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _at_every_size(monkeypatch):
    monkeypatch.setattr(sizes, "WITHOUT_GRAD", 0)
    monkeypatch.setattr(sizes, "AGAINST_ONE_KERNEL", 0)


@pytest.fixture
def calls(monkeypatch):
    """How often each fused op has run, so that a test can't pass by falling back."""
    counts = Counter()

    def counted(name, op):
        def call(*args, **kwargs):
            counts[name] += 1
            return op(*args, **kwargs)

        return call

    for name in ops.__all__:
        if name.islower():
            monkeypatch.setattr(ops, name, counted(name, getattr(ops, name)))
    monkeypatch.setattr(rotation, "unchecked_rotary", counted("rotary", rotation.unchecked_rotary))
    norm = norms.unchecked_norm
    monkeypatch.setattr(
        norms, "unchecked_norm", lambda *args: counted("layer_norm" if args[5] else "rms_norm", norm)(*args)
    )
    return counts
