# Fine-tune all of Qwen2.5-7B-Instruct on one GPU, with its state in host memory: data.path=FILE
# That state takes 16 bytes a parameter, or 122 GB. With less memory, add speed.nvme_path=FOLDER to keep it in a file.
# The model is built in temporary files, which take 31 GB in that folder, or else in TMPDIR.

extends: finetune

model:
  pretrained: Qwen/Qwen2.5-7B-Instruct

optimizer:
  lr: 1e-5

trainer:
  devices: 1
  strategy: speed_stage_3_offload

speed:
  activation_checkpointing: true
  checkpoint: sharded  # A single file would be gathered in memory first. backend=composer needs speed.checkpoint=single.

sample:
  max_new_tokens: 0  # It would be generated on the CPU.
