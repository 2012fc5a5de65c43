#include "library.h"

#include <dlfcn.h>

library_functions lib;

static const struct {
    const char *name;
    void *slot;
} functions[] = {
#define ENTRY(name) {#name, (void *)&lib.name},
    LIBRARY_FUNCTIONS(ENTRY)
#undef ENTRY
};

enum {
    FUNCTION_COUNT = sizeof functions / sizeof *functions,
    NEEDED_VERSION = DDP_VERSION_MAJOR * 1000000 + DDP_VERSION_MINOR * 1000 + DDP_VERSION_PATCH,
    VERSION_CAPACITY = 40
};

static void format_version(char text[VERSION_CAPACITY], int32_t version) {
    (void)snprintf(text, VERSION_CAPACITY, "%d.%d.%d", version / 1000000, version / 1000 % 1000,
                   version % 1000);
}

static bool refuse_library(PyObject *path, const char *problem, const char *detail) {
    char needed[VERSION_CAPACITY];
    format_version(needed, NEEDED_VERSION);
    PyObject *message = PyUnicode_FromFormat(
        "%U %s %s. This package needs libddp %s or a later %d.x. Point LIBDDP_LIBRARY at such a "
        "library, or unset it and reinstall the package.",
        path, problem, detail, needed, DDP_VERSION_MAJOR);
    if (message) PyErr_SetImportError(message, NULL, path);
    Py_XDECREF(message);
    return false;
}

static bool load_functions(PyObject *path) {
    PyObject *encoded = PyUnicode_EncodeFSDefault(path);
    if (!encoded) return false;
    void *library = dlopen(PyBytes_AsString(encoded), RTLD_NOW | RTLD_LOCAL);
    const char *cause = library ? NULL : dlerror();
    Py_DECREF(encoded);
    if (!library) return refuse_library(path, "cannot be loaded:", cause);

    const char *missing = NULL;
    for (int i = 0; i < FUNCTION_COUNT; i++) {
        void *function = dlsym(library, functions[i].name);
        memcpy(functions[i].slot, (void *)&function, sizeof function);
        if (!function && !missing) missing = functions[i].name;
    }
    if (!lib.ddp_version) return refuse_library(path, "is not libddp: it lacks", "ddp_version");
    int32_t version = lib.ddp_version();
    char found[VERSION_CAPACITY];
    format_version(found, version);
    /* A patch release adds nothing to the ABI. */
    if (version / 1000000 != DDP_VERSION_MAJOR || version / 1000 < NEEDED_VERSION / 1000) {
        return refuse_library(path, "is libddp", found);
    }
    if (!missing) return true;
    char problem[VERSION_CAPACITY + 32];
    (void)snprintf(problem, sizeof problem, "is libddp %s but lacks", found);
    return refuse_library(path, problem, missing);
}

static bool add_function_names(PyObject *module) {
    PyObject *names = PyTuple_New(FUNCTION_COUNT);
    for (int i = 0; names && i < FUNCTION_COUNT; i++) {
        PyObject *name = PyUnicode_FromString(functions[i].name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    bool added = names && PyModule_AddObjectRef(module, "FUNCTIONS", names) == 0;
    Py_XDECREF(names);
    return added;
}

bool library_load(PyObject *module) {
    char version[VERSION_CAPACITY];
    format_version(version, NEEDED_VERSION);
    PyObject *choose = import_from("libddp._paths", "choose_library");
    PyObject *path = choose ? PyObject_CallNoArgs(choose) : NULL;
    bool loaded = path && load_functions(path) && add_function_names(module) &&
                  PyModule_AddObjectRef(module, "LIBRARY_PATH", path) == 0 &&
                  PyModule_AddStringConstant(module, "VERSION", version) == 0;
    Py_XDECREF(choose);
    Py_XDECREF(path);
    return loaded;
}
