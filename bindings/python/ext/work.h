/* libddp.Work: an asynchronous operation. */
#ifndef DDP_PYTHON_WORK_H
#define DDP_PYTHON_WORK_H

#include "call.h"

/* What an operation keeps alive until it completes, whether or not its Work still exists. */
typedef struct operation {
    ddp_work *handle;
    PyObject *owner;
    comm_call *calls; /* from call_new; may be null */
    bool is_awaited;  /* it counts in the `awaited` of its owner */
    /* Optional. Runs once at completion; returns an exception that fails the operation, or null. */
    PyObject *(*conclude)(const struct operation *op);
} operation;

bool work_init(PyObject *module);

/* Comes before the submission, after which nothing may fail. The caller fills in *op, and drops
 * the Work if the submission fails. */
PyObject *work_new(PyObject *owner, operation **op);

/* For an operation that was submitted as a blocking call, and succeeded. Fails as wait() would. */
bool work_record_success(PyObject *object);

/* Work.wait_on_stream. */
bool work_order_stream(PyObject *object, void *stream);

/* Has the operation concluded as soon as it completes, not when someone next looks. */
void work_conclude_promptly(PyObject *object);

#endif
