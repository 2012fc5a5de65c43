/* The collectives, send and recv, as methods of libddp.Communicator and libddp.Group. */
#ifndef DDP_PYTHON_METHODS_H
#define DDP_PYTHON_METHODS_H

#include "call.h"

typedef enum method_owner { OF_COMMUNICATOR, OF_GROUP } method_owner;

/* Fills the first CALL_KIND_COUNT entries of a type's method table. */
void methods_define(PyMethodDef *table, method_owner owner);

#endif
