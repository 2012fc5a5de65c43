/* Lends a communicator's handle to an adapter's native code, which uses it later, on other threads
 * and without the GIL. */
#ifndef DDP_PYTHON_LOAN_H
#define DDP_PYTHON_LOAN_H

#include "communicator.h"

bool loan_init(PyObject *module);

/* Waits for the calls that a borrower has yet to make for this thread, so that the next one comes
 * after them. Runs Python code if the communicator is lent. */
bool loan_settle(const communicator *self);

/* Takes a handle back from its borrowers, before it is destroyed. Sets no exception. */
void loan_recall(ddp_comm *handle);

#endif
