# Your own LightningModule and data, by import path. Running it runs the code in own_example.py, beside this file.
# For the ComposerModel in that file: backend=composer module.class_path=own_example.composer_classifier

module:
  class_path: own_example.Classifier
  init_args:
    width: 64

datamodule:
  class_path: own_example.Rings
  init_args:
    batch_size: 32

# These two apply because the module has no configure_optimizers.
optimizer:
  lr: 1e-2
scheduler:
  name: cosine

trainer:
  max_steps: 200
  validate_every_n_steps: 50
