"""DeepSpeed configs of the kinds that people have."""

# Nearly all "auto", as for transformers' Trainer.
ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2, "min_loss_scale": 1},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "steps_per_print": 2000,
}

ADAM = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}
# Nothing "auto" but the length of the run.
STATED = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e2},
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.05,
    "optimizer": {"type": "Adam", "params": ADAM},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 2, "warmup_type": "linear", "total_num_steps": "auto"},
    },
}
# What its schedule multiplies the learning rate by, in a run of 6 steps and after it.
FRACTIONS = (0, 0, 0.5, 1, 0.75, 0.5, 0.25)

RAMP = {
    "min_difficulty": 4,
    "max_difficulty": 16,
    "schedule_type": "fixed_linear",
    "schedule_config": {"total_curriculum_step": 3, "difficulty_step": 4},
}
LEGACY_CURRICULUM = {"curriculum_learning": {"enabled": True, "curriculum_type": "seqlen", **RAMP}}


def curriculum(**metrics):
    sampling = {"enabled": True, "curriculum_learning": {"enabled": True, "curriculum_metrics": metrics}}
    return {"data_efficiency": {"enabled": True, "seed": 7, "data_sampling": sampling}}


def random_ltd(start, end, steps, unit, **keys):
    config = {"require_steps": steps, "seq_per_step": unit}
    schedule = {"min_value": start, "max_value": end, "schedule_type": "fixed_linear", "schedule_config": config}
    routing = {"enabled": True, "random_ltd": {"enabled": True, "random_ltd_schedule": schedule, **keys}}
    return {"data_efficiency": {"enabled": True, "data_routing": routing}}
