/* Stated limits. Each is far above real use, and is refused at once. */
#ifndef DDP_BASE_LIMITS_H
#define DDP_BASE_LIMITS_H

enum {
    LIMIT_RANKS = 1 << 14,   /* ranks of one job */
    LIMIT_HOST_RANKS = 1024, /* of those, on one host */
    LIMIT_TENSORS = 1 << 24, /* tensors in one bucket set */
    LIMIT_NAME_BYTES = 4096, /* of a tensor's name */
    LIMIT_WORK = 1 << 18, /* work handles that are pending or not released, and calls in a group */
    LIMIT_HISTORY = 1 << 24, /* operations that a rank remembers */
};

#endif
