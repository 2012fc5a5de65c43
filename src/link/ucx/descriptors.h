/* Keeps UCX's sockets out of child processes, where they would hide this rank's death.
 *
 * UCX does not tell which they are, but /proc shows what its event descriptor watches. Without
 * /proc, nothing is found. One thread at a time uses each set. */
#ifndef DDP_LINK_UCX_DESCRIPTORS_H
#define DDP_LINK_UCX_DESCRIPTORS_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

typedef struct ucx_sockets {
    struct ucx_sockets *next;
    ino_t *inodes; /* by descriptor, or 0. UCX may have closed it since, and the host reused it. */
    size_t capacity;
    int event_fd;
} ucx_sockets;

/* From here until forget, a forked child closes what the set has found. */
void ucx_sockets_guard(ucx_sockets *self);
void ucx_sockets_forget(ucx_sockets *self);

/* True in a child that was forked while a set was guarded. UCX takes its thread to be running
 * there, and would add to the parent's event set. */
bool ucx_sockets_were_inherited(void);

/* The worker's event descriptor, or -1 before that is closed. */
void ucx_sockets_set_watcher(ucx_sockets *self, int event_fd);

/* These also mark what they find as close-on-exec. */
void ucx_sockets_find_listeners(ucx_sockets *self, int port);
void ucx_sockets_find_watched(ucx_sockets *self);

/* Of all sets. Thread-safe. Returns how many it has listed. */
int ucx_sockets_list_listeners(int *fds, int capacity);

/* What the kernel holds is still delivered, and any further write fails at once. */
void ucx_sockets_stop_writing(const ucx_sockets *self);

#endif
