/* The engine for ranks on several hosts: algorithms over sends and receives. */
#ifndef DDP_ENGINE_P2P_P2P_ENGINE_H
#define DDP_ENGINE_P2P_P2P_ENGINE_H

#include "engine/engine.h"
#include "engine/p2p/plan.h"
#include "link/post/post.h"
#include "link/shm/arena.h"

/* The arguments must outlive the engine. Scratch memory comes from the arena, where other ranks can
 * read it directly, or from the heap if that is NULL. All ranks give the same rules. */
ddp_status p2p_engine_create(post_office *office, arena *own, const kernel_set *kernels,
                             plan_rules rules, engine **created);

#endif
