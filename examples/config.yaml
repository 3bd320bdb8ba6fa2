seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_steps: 50
  log_every_n_steps: 5
  limit_val_batches: 0
  plugins:
    - class_path: lightning_efficient.LossScalingPrecision
      init_args:
        init_scale: 16384
        fp32_modules: torch.nn.LayerNorm
  callbacks:
    - class_path: lightning_efficient.GradientAccumulator
      init_args:
        accumulation_steps: 2
        weight: tokens
    - class_path: lightning_efficient.ActivationCheckpointing
      init_args:
        modules: network.blocks.*
        memory_budget: 70%
    - class_path: lightning_efficient.GradientCompression
      init_args:
        threshold:
          class_path: lightning_efficient.TargetDensityThreshold
          init_args:
            density: 1e-2
