#include "base/wheel.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* pip puts this library in libddp/lib. */
bool wheel_find(const char *folder, const char *name, char path[PATH_MAX]) {
    static const char anchor = 0;
    Dl_info own;
    const char *slash = dladdr(&anchor, &own) ? strrchr(own.dli_fname, '/') : NULL;
    if (!slash) return false;
    int length = snprintf(path, PATH_MAX, "%.*s/../../%s/%s", (int)(slash - own.dli_fname),
                          own.dli_fname, folder, name);
    return length < PATH_MAX && access(path, R_OK) == 0;
}
