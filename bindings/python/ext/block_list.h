/* A list with an array for each rank, which the library sees as one buffer with gaps. */
#ifndef DDP_PYTHON_BLOCK_LIST_H
#define DDP_PYTHON_BLOCK_LIST_H

#include "call.h"

/* Holds the arrays, and gives buffer->held their type and lowest address. */
bool block_list_hold(call_buffer *buffer, PyObject *list, int32_t ranks, const char *name,
                     array_access access, ddp_dtype as, placement *place);

/* Fills in the counts and offsets, in elements of `dtype`. */
bool block_list_describe(call_buffer *buffer, const char *name, ddp_dtype dtype);

#endif
