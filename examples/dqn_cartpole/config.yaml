training:
  seed: 0
  steps: 50000
  checkpoint_every: 2500  # Steps. The checkpoint is taken when the episode ends.
  warmup: 1000  # Steps before learning starts.
  learn_every: 2
  target_every: 128
  hidden: 128
  gamma: 0.99
  learning_rate: 0.002
  learning_rate_half_life: 15000
  exploration_steps: 8000
  final_epsilon: 0.02

buffer:
  storage:
    type: tensor  # Or memmap, or list. A run may even change this before it resumes.
    capacity: 100000
  batch_size: 128
