format_version: 1
data: /tmp/images
origin: null
limit: null
seed: 0
epochs: null
max_steps: 4
recipe_epochs: 200.0
batch_size: 16
norm_batch: 16
image_size: 16
precision: fp32
method:
  name: simclr
  temperature: 0.2
  hidden: 8
  dim: 8
method_source: null
backbone:
  name: resnet10t
  small_stem: true
  channels: [8, 8, 8, 8]
  stem_width: 8
optimizer:
  name: lars
  lr: 3.0
  lr_scaling: sqrt
  warmup_epochs: 10.0
  schedule: cosine
  final_lr: 0.0
  weight_decay: 1.0e-06
  final_weight_decay: null
  decay_vectors: false
  clip_norm: 0.0
  clip_each_tensor: false
  momentum: 0.9
  trust: 0.001
  lr_in_momentum: true
  betas: [0.9, 0.999]
  eps: 1.0e-08
normalisation:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
views:
  view1:
    count: 1
    size: null
    crop: [0.25, 1.0]
    aspect: [0.75, 1.3333333333333333]
    centre: 1.0
    interpolation: bilinear
    flip: 0.5
    vertical_flip: 0.0
    rotation: 0.0
    jitter: 0.8
    brightness: 0.4
    contrast: 0.4
    saturation: 0.4
    hue: 0.1
    greyscale: 0.2
    blur: 0.0
    blur_sigma: [0.1, 2.0]
    solarise: 0.0
    normalise: true
  view2:
    count: 1
    size: null
    crop: [0.25, 1.0]
    aspect: [0.75, 1.3333333333333333]
    centre: 1.0
    interpolation: bilinear
    flip: 0.5
    vertical_flip: 0.0
    rotation: 0.0
    jitter: 0.8
    brightness: 0.4
    contrast: 0.4
    saturation: 0.4
    hue: 0.1
    greyscale: 0.2
    blur: 0.0
    blur_sigma: [0.1, 2.0]
    solarise: 0.0
    normalise: true
loader: torch
tracking: none
experiment: untaught
log_every: 1
checkpoint_every: 2
keep_checkpoints: 3
keep_encoders: 0
workers: 1
most_workers: null
zero: 0
micro_batch: 16
activation_checkpointing: false
offload_optimizer: false
device: cpu
loader_threads: 2
address: null
gpu_type: null
cpus_per_worker: 2
time_limit: null
timeout: 10m
restarts: 3
