"""Small and quick, since compute-sanitizer runs it too. tests/ops has the thorough tests of each kernel."""

import torch
from support.gpus import needs_gpu

from speed_strategy.ops.core.verification import verify_ops

pytestmark = needs_gpu


def test_every_variant_of_every_kernel_gives_its_references_result():
    verdicts = list(verify_ops(torch.device("cuda", 0)))
    assert verdicts and [verdict for verdict in verdicts if verdict.problem or not verdict.checked] == []
