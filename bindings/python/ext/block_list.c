#include "block_list.h"

#include "errors.h"
#include "library.h"

static bool hold_block(call_buffer *buffer, PyObject *object, const char *name, array_access access,
                       ddp_dtype as, placement *place) {
    char entry[32];
    (void)snprintf(entry, sizeof entry, "%s[%d]", name, buffer->block_count);
    array *block = &buffer->blocks[buffer->block_count++];
    if (!array_hold(block, object, entry, access, as, place) ||
        !array_check_same_type(block, entry, buffer->blocks, "the first")) {
        return false;
    }
    array *whole = &buffer->held;
    array_set_type(whole, block->kind, block->element_bytes);
    if (block->bytes && (!whole->data || (uintptr_t)block->data < (uintptr_t)whole->data))
        whole->data = block->data;
    return true;
}

bool block_list_hold(call_buffer *buffer, PyObject *list, int32_t ranks, const char *name,
                     array_access access, ddp_dtype as, placement *place) {
    if (PyList_Size(list) != ranks) {
        return error_fail(DDP_ERROR_ARGUMENT,
                          "%s is a list of %zd. Pass one array for each of the %d ranks.", name,
                          PyList_Size(list), ranks);
    }
    buffer->blocks = calloc((size_t)ranks, sizeof *buffer->blocks);
    if (!buffer->blocks) return PyErr_NoMemory() != NULL;
    for (int32_t rank = 0; rank < ranks; rank++) {
        /* An exporter may run Python code that changes the list. */
        PyObject *object = PySequence_GetItem(list, rank);
        bool ok = object && hold_block(buffer, object, name, access, as, place);
        Py_XDECREF(object);
        if (!ok) return false;
    }
    return true;
}

bool block_list_describe(call_buffer *buffer, const char *name, ddp_dtype dtype) {
    size_t element = lib.ddp_dtype_size(dtype);
    buffer->counts = calloc((size_t)buffer->block_count, sizeof *buffer->counts);
    buffer->offsets = calloc((size_t)buffer->block_count, sizeof *buffer->offsets);
    if (!buffer->counts || !buffer->offsets) return PyErr_NoMemory() != NULL;
    for (int32_t rank = 0; rank < buffer->block_count; rank++) {
        const array *block = &buffer->blocks[rank];
        size_t distance = block->bytes ? (uintptr_t)block->data - (uintptr_t)buffer->held.data : 0;
        if (distance % element != 0) {
            return error_fail(DDP_ERROR_ARGUMENT,
                              "The arrays in %s are not all aligned to their elements. Pass "
                              "aligned copies.",
                              name);
        }
        buffer->counts[rank] = block->bytes / element;
        buffer->offsets[rank] = distance / element;
    }
    return true;
}
