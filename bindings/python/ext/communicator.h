/* libddp.Communicator: its life and state. methods.c has its operations. */
#ifndef DDP_PYTHON_COMMUNICATOR_H
#define DDP_PYTHON_COMMUNICATOR_H

#include "common.h"

/* The GIL guards every field. */
typedef struct communicator {
    PyObject base;
    ddp_comm *handle; /* null once destruction has begun */
    int32_t rank;
    int32_t size;
    int calls;   /* threads that use the handle with the GIL released */
    int awaited; /* pending operations that a stream waits for, and which closing must finish */
    bool closed;
    bool owes_stop; /* it has requested a stop of which the ranks have not learned */
    struct communicator *successor; /* what shrink made of it */
    unsigned generation;
    struct communicator *next; /* among all that exist */
    PyObject *weak_references;
} communicator;

extern PyTypeObject *communicator_type;

bool communicator_init(PyObject *module);

/* One without a handle. Once the library has given it one, or failed to, it is published: that
 * takes the reference, and returns it unless something failed. */
communicator *communicator_new(void);
PyObject *communicator_publish(communicator *self, bool succeeded);

/* Fails if the handle may not be used. The answer holds until Python code next runs. */
bool communicator_check(const communicator *self);

/* Does nothing if the handle is gone. Sets no exception. */
void communicator_abort(communicator *self, const char *reason);

/* Tells the other ranks that the current exception has replaced a collective call. */
void communicator_refuse(communicator *self);

/* For the interpreter's exit. No communicator can be made afterwards. */
void communicator_close_all(void);
bool communicator_check_not_exiting(void);

#endif
