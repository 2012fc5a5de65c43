#include "control/ancestry.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_GENERATIONS = 64 };

static FILE *open_entry(pid_t pid, const char *name) {
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return fopen(path, "re");
}

static pid_t parent_of(pid_t pid) {
    FILE *file = open_entry(pid, "stat");
    if (!file) return 0;
    char line[256];
    line[fread(line, 1, sizeof line - 1, file)] = '\0';
    fclose(file);
    /* "pid (name) S parent ...", where the name may hold anything. */
    const char *rest = strrchr(line, ')');
    return rest && strlen(rest) > 4 ? (pid_t)strtol(rest + 4, NULL, 10) : 0;
}

/* Whether the "NAME=value" entry is about this variable, and has this process's value. */
static bool is_our_value(const char *entry, const char *variable) {
    size_t length = strlen(variable);
    if (strncmp(entry, variable, length) != 0 || entry[length] != '=') return false;
    const char *ours = getenv(variable);
    return ours && strcmp(entry + length + 1, ours) == 0;
}

/* How many of the variables the process started with, at our values; -1 if that is hidden. */
static int count_shared(pid_t pid, const char *const *variables) {
    FILE *file = open_entry(pid, "environ");
    if (!file) return -1;
    int shared = 0;
    char *entry = NULL;
    size_t capacity = 0;
    while (getdelim(&entry, &capacity, '\0', file) > 0) {
        for (const char *const *name = variables; *name; name++) {
            shared += is_our_value(entry, *name);
        }
    }
    if (!feof(file)) shared = -1;
    free(entry);
    fclose(file);
    return shared;
}

bool ancestry_find_setter(const char *const *variables, ancestor *setter) {
    int set = 0;
    for (const char *const *name = variables; *name; name++) set += getenv(*name) != NULL;

    pid_t pid = getppid();
    for (int distance = 1; pid > 0 && distance <= MOST_GENERATIONS; distance++) {
        int shared = count_shared(pid, variables);
        if (shared < 0) return false;
        if (shared < set) {
            *setter = (ancestor){.pid = pid, .distance = distance};
            return true;
        }
        pid = parent_of(pid);
    }
    return false;
}

pid_t ancestry_spawner(void) {
    pid_t parent = getppid();
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/exe", parent);
    struct stat ours;
    struct stat theirs;
    if (stat("/proc/self/exe", &ours) || stat(path, &theirs)) return 0;
    return ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino ? parent : 0;
}
