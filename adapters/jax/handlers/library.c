#include "library.h"

#include <dlfcn.h>

library_functions lib;

const char *ddp_jax_load(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
#define FIND(name)                                                                                 \
    if (!(lib.name = (__typeof__(name) *)dlsym(library, #name))) return dlerror();
    LIBRARY_FUNCTIONS(FIND)
#undef FIND
    return NULL;
}
