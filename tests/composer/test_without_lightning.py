import subprocess
import sys

SCRIPT = """
import sys
sys.modules["lightning"] = None
import composer, torch
from composer.models import ComposerClassifier
from speed_strategy.composer import Speed

model = ComposerClassifier(torch.nn.Linear(4, 2), num_classes=2)
before = model.module.weight.detach().clone()
loader = torch.utils.data.DataLoader([(torch.ones(4), 0)] * 4, batch_size=2)
optimizer = torch.optim.AdamW(model.parameters())
trainer = composer.Trainer(model=model, optimizers=optimizer, device="cpu", algorithms=[Speed()])
trainer.fit(train_dataloader=loader, duration="2ba")
assert not torch.equal(model.module.weight, before)
"""


def test_composer_trains_where_lightning_does_not_import(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=tmp_path)
