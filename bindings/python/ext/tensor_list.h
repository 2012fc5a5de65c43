/* A caller's list of arrays, or dict of them by name, held as ddp_tensors. */
#ifndef DDP_PYTHON_TENSOR_LIST_H
#define DDP_PYTHON_TENSOR_LIST_H

#include "array.h"

/* Starts zeroed. */
typedef struct tensor_list {
    size_t count;
    ddp_tensor *tensors;
    array *held;
    PyObject *items; /* keeps the names alive */
} tensor_list;

/* As array_hold, for each. With a null `place` each may lie anywhere. Release after a failure too.
 */
bool tensor_list_hold(tensor_list *list, PyObject *arrays, const char *name, array_access access,
                      ddp_dtype as, placement *place);
void tensor_list_release(tensor_list *list);

#endif
