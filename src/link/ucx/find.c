#include "link/ucx/find.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "base/wheel.h"

void *ucx_find_held(const char *path) {
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (handle) dlclose(handle);
    return handle;
}

static bool is_in_folder(const char *folder, const char *name, char path[PATH_MAX]) {
    return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX && access(path, R_OK) == 0;
}

/* LD_LIBRARY_PATH, the program's run path and the default folders. */
static bool is_in_search_path(const char *name) {
    void *program = dlopen(NULL, RTLD_LAZY);
    if (!program) return false;
    Dl_serinfo size;
    Dl_serinfo *folders = NULL;
    if (dlinfo(program, RTLD_DI_SERINFOSIZE, &size) == 0) folders = malloc(size.dls_size);
    bool is_found = false;
    if (folders && dlinfo(program, RTLD_DI_SERINFOSIZE, folders) == 0 &&
        dlinfo(program, RTLD_DI_SERINFO, folders) == 0) {
        char path[PATH_MAX];
        const Dl_serpath *entries = folders->dls_serpath;
        for (unsigned i = 0; i < folders->dls_cnt && !is_found; i++) {
            is_found = is_in_folder(entries[i].dls_name, name, path);
        }
    }
    free(folders);
    dlclose(program);
    return is_found;
}

/* Every format of ldconfig's cache holds its paths as terminated strings. */
static bool is_in_loader_cache(const char *name) {
    FILE *cache = fopen("/etc/ld.so.cache", "re");
    if (!cache) return false;
    char *text = NULL;
    size_t capacity = 0;
    bool is_found = false;
    while (!is_found && getdelim(&text, &capacity, '\0', cache) > 0) {
        const char *slash = strrchr(text, '/');
        is_found = slash && strcmp(slash + 1, name) == 0 && access(text, R_OK) == 0;
    }
    free(text);
    fclose(cache);
    return is_found;
}

bool ucx_find(const char *setting, const char *name, char path[PATH_MAX]) {
    const char *wanted = *setting ? setting : name;
    text_copy(path, PATH_MAX, wanted);
    if (strchr(wanted, '/')) return access(wanted, R_OK) == 0;
    if (ucx_find_held(wanted) || is_in_search_path(wanted) || is_in_loader_cache(wanted))
        return true;
    return !*setting && wheel_find("libucx/lib", name, path);
}
