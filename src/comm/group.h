/* Groups: calls that are collected, and then submitted as one piece of work. */
#ifndef DDP_COMM_GROUP_H
#define DDP_COMM_GROUP_H

#include "comm/types.h"

/* Used by one thread at a time. */
struct ddp_group {
    ddp_comm *comm;
    submission *calls;
    size_t count, capacity;
    bool has_collective; /* also one that was refused */
    ddp_status refusal;  /* the first, with its message */
    char message[MESSAGE_CAPACITY];
};

ddp_status group_create(ddp_comm *comm, ddp_group **created);
void group_destroy(ddp_group *self);

/* Takes over the call's storage. */
ddp_status group_add(ddp_group *self, const submission *asked);

/* For a call that is refused with the thread's message. */
void group_spoil(ddp_group *self, ddp_status status, bool is_collective);

/* For the parts_hash of each operation that the calls become, on the host or on a device. */
uint32_t group_hash(const submission *calls, size_t count);

ddp_status group_submit(ddp_group *self, ddp_work **handle);

#endif
