format_version: 1
data: /tmp/images
shuffle: full
channels: 3
origin: null
init: null
pairs: null
rankings: null
label_fraction: 1.0
limit: null
seed: 0
epochs: null
max_steps: 4
time: null
recipe_epochs: 200.0
batch_size: 16
norm_batch: 16
image_size: 32
centre: null
squash: false
interpolation: bicubic
precision: fp32
fast:
  sizes: [0.5, 0.5, 0.5, 0.5, 0.75]
  tokens: [1.0]
  draws: 2
  area: 0.6
method:
  name: simclr
  temperature: 0.15
  hidden: 16
  dim: 8
  one_pass: true
method_source: null
backbone:
  name: vit_tiny_patch16_224
  small_stem: true
  authors_pooling: true
  embed_dim: 8
  depth: 2
  num_heads: 2
  patch_size: 4
backbone_source: null
optimizer:
  name: muon
  lr: 0.008
  lr_scaling: sqrt
  warmup_epochs: 10.0
  schedule: linear
  hold: 0.5
  drops: [0.6, 0.8]
  drop_factor: 0.1
  final_lr: 0.0
  vector_lr_scale: 4.0
  weight_decay: 0.4
  final_weight_decay: null
  decay_vectors: false
  clip_norm: 0.0
  clip_each_tensor: false
  momentum: 0.9
  nesterov: false
  trust: 0.001
  lr_in_momentum: false
  larc: false
  betas: [0.9, 0.99]
  eps: 1.0e-08
  newton_schulz_steps: 3
unfreeze:
  blocks: null
  after: 0.0
  ramp: 0.0
normalisation:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  black: null
  white: null
domain: photo
views:
  view1:
    count: 1
    size: null
    crop: [0.25, 1.0]
    aspect: [0.75, 1.3333333333333333]
    centre: 1.0
    interpolation: bilinear
    quarter_turns: false
    stain: 0.0
    gamma: 0.0
    grid: 0
    cell: null
    patch: 1.0
    each_patch: false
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
    one_channel: 0.0
    channel_shift: 0
    noise: 0.0
    standardise: false
    normalise: true
  view2:
    count: 1
    size: null
    crop: [0.25, 1.0]
    aspect: [0.75, 1.3333333333333333]
    centre: 1.0
    interpolation: bilinear
    quarter_turns: false
    stain: 0.0
    gamma: 0.0
    grid: 0
    cell: null
    patch: 1.0
    each_patch: false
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
    one_channel: 0.0
    channel_shift: 0
    noise: 0.0
    standardise: false
    normalise: true
loader: torch
cache_size: 20GB
frozen_cache: 8GB
max_bad_share: 0.1
tracking: none
experiment: untaught
val: null
val_every: null
val_label: null
val_group: null
val_task: null
monitors: null
collapse_patience: 500
log_every: 1
checkpoint_every: 2
keep_checkpoints: 3
keep_encoders: 10
workers: 1
most_workers: null
zero: 0
micro_batch: 16
activation_checkpointing: false
offload_optimizer: false
compile: false
kernels: [optimizer, teacher, softmax, batch_norm, views]
gpu_decoding: true
profile: false
device: cpu
loader_threads: 2
address: null
gpu_type: null
cpus_per_worker: 2
time_limit: null
timeout: 10m
restarts: 3
