#include "tensor_list.h"

#include "arguments.h"

static bool hold_one(tensor_list *list, size_t index, bool is_named, const char *name,
                     array_access access, ddp_dtype as, placement *place) {
    PyObject *item = PyList_GetItem(list->items, (Py_ssize_t)index);
    ddp_tensor *tensor = &list->tensors[index];
    array *held = &list->held[index];
    PyObject *key = NULL;
    if (is_named && (!PyArg_Parse(item, "(OO)", &key, &item) ||
                     !argument_text(key, "The name of an array", &tensor->name))) {
        return false;
    }
    char entry[48];
    (void)snprintf(entry, sizeof entry, "%s[%zu]", name, index);
    const char *shown = is_named ? tensor->name : entry;
    if (!array_hold(held, item, shown, access, as, place) ||
        !array_check_reducible(held, shown, DDP_SUM))
        return false;
    tensor->struct_size = sizeof *tensor;
    tensor->data = held->data;
    tensor->count = array_count(held);
    tensor->dtype = held->dtype;
    tensor->device_type = place->device_type;
    return true;
}

bool tensor_list_hold(tensor_list *list, PyObject *arrays, const char *name, array_access access,
                      ddp_dtype as, placement *place) {
    bool is_named = PyDict_Check(arrays);
    if (!is_named && !PyList_Check(arrays) && !PyTuple_Check(arrays))
        return argument_refuse(arrays, name, "a list of arrays, or a dict of arrays by name");
    list->items = is_named ? PyMapping_Items(arrays) : PySequence_List(arrays);
    if (!list->items) return false;
    size_t count = (size_t)PyList_Size(list->items);
    list->tensors = calloc(count + 1, sizeof *list->tensors);
    list->held = calloc(count + 1, sizeof *list->held);
    if (!list->tensors || !list->held) return PyErr_NoMemory() != NULL;
    while (list->count < count) {
        placement own = {0};
        if (!hold_one(list, list->count++, is_named, name, access, as, place ? place : &own))
            return false;
    }
    return true;
}

void tensor_list_release(tensor_list *list) {
    for (size_t i = 0; i < list->count; i++) array_release(&list->held[i]);
    free(list->held);
    free(list->tensors);
    Py_XDECREF(list->items);
}
