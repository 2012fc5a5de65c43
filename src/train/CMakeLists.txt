target_sources(ddp_core PRIVATE
  agreement.c arithmetic.c buckets.c device_scaler.c drift.c layout.c outcome.c piece.c
  pipeline_schedule.c pipeline_split.c residuals.c sampler.c scaler.c scaler_format.c statistics.c
  step.c step_launch.c strategy.c substitute.c tensors.c tensors_on_device.c update.c
  device/bucket.c device/outcome.c device/samples.c device/set.c device/step.c
  sharded/publish.c sharded/sharded.c sharded/state.c)
add_subdirectory(server)
