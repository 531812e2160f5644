# Train LoRA adapters for SmolLM2-1.7B-Instruct on a base in 4 bits: data.path=FILE
# It needs peft and bitsandbytes. For 8 bits, add model.quantization=int8.

extends: lora

model:
  quantization: nf4
