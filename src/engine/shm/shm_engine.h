/* The engine for ranks that share a host. */
#ifndef DDP_ENGINE_SHM_SHM_ENGINE_H
#define DDP_ENGINE_SHM_SHM_ENGINE_H

#include "engine/engine.h"
#include "link/shm/neighbours.h"

/* The arguments must outlive the engine. All ranks give the same `inline_bytes`, or 0. */
ddp_status shm_engine_create(arena *own, neighbours *others, const kernel_set *kernels,
                             size_t inline_bytes, bool is_crowded, engine **created);

#endif
