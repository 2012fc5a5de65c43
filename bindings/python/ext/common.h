/* Included first by every file. Functions need the GIL unless their comment says otherwise. Those
 * that return bool or a pointer set a Python exception when they fail. */
#ifndef DDP_PYTHON_COMMON_H
#define DDP_PYTHON_COMMON_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ddp_abi.h"

/* Method tables hold functions of every calling convention under one type. */
#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

static inline PyObject *object_new(PyTypeObject *type) { return PyType_GenericAlloc(type, 0); }

/* The last step of a deallocator. */
static inline void object_free(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static inline PyTypeObject *module_add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    if (type && PyModule_AddType(module, type) < 0) Py_CLEAR(type);
    return type;
}

static inline PyObject *import_from(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

/* Messages may be cut in mid-character or quote a variable in any encoding. Null gives None. */
static inline PyObject *text_from_library(const char *text) {
    if (!text) return Py_NewRef(Py_None);
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

#endif
