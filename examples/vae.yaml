# For vae.py. Any key can be replaced on the command line, as in optimizer.params.lr=3e-4.
epochs: 30
train_batch_size: 32
eval_batch_size: 128
optimizer:
  name: adamw
  params: {lr: 3e-3, weight_decay: 1e-2}
scheduler:
  name: ReduceLROnPlateau
  params: {factor: 0.5, patience: 2}
clip_norm: 10
patience: 6
seed: 1
output_dir: runs/vae

network:
  hidden: 128
  latent: 8
