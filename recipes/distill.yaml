# Teach SmolLM2-135M-Instruct to answer as SmolLM2-1.7B-Instruct does, on chats or on responses: data.path=FILE
# For other models, add model.pretrained=NAME objective.teacher=NAME. The two must have the same tokenizer.

extends: finetune

objective:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
  temperature: 2
  alpha: 0.5  # The teacher's part of the loss. The data's own tokens have the rest.
