"""LoRA, through peft."""
