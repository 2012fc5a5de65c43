/* The module's functions on a ddp_server in a capsule, which libddp.Server wraps, and the methods
 * of Buckets that only sets with servers need. */
#ifndef DDP_PYTHON_SERVER_H
#define DDP_PYTHON_SERVER_H

#include "buckets_object.h"

bool server_init(PyObject *module);

/* Reads shared_servers, which may be absent or None. */
bool server_read_shared(PyObject *argument, ddp_buckets_options *options);

PyObject *server_settle(buckets *self, PyObject *unused);
PyObject *server_lost_workers(buckets *self, void *unused);

#endif
