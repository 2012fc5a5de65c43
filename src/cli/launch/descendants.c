#include "launch/descendants.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Returns 0 if the process is gone. */
static pid_t parent_of(pid_t pid, bool *is_zombie) {
    char path[32], text[512] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    /* "pid (name) state parent ...", where the name may hold anything. */
    const char *name_end = length > 0 ? strrchr(text, ')') : NULL;
    if (!name_end || strlen(name_end) < sizeof ") S 1") return 0;
    if (is_zombie) *is_zombie = name_end[2] == 'Z';
    return (pid_t)strtol(name_end + 4, NULL, 10);
}

static bool is_at_or_below(pid_t pid, pid_t ancestor) {
    while (pid > 0 && pid != ancestor) pid = parent_of(pid, NULL);
    return pid == ancestor;
}

/* In a new pid namespace under the old /proc, its numbers mean other processes than ours. */
static bool proc_uses_our_pids(void) {
    char text[16] = "";
    return readlink("/proc/self", text, sizeof text - 1) > 0 && strtol(text, NULL, 10) == getpid();
}

int descendants_signal(int number) {
    DIR *processes = proc_uses_our_pids() ? opendir("/proc") : NULL;
    if (!processes) return 0;
    pid_t self = getpid();
    int reached = 0;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        bool is_zombie = false;
        pid_t parent = pid > 0 ? parent_of(pid, &is_zombie) : 0;
        if (!is_at_or_below(parent, self) || kill(pid, number) != 0) continue;
        kill(pid, SIGCONT);
        /* Another's zombie may stay for ever, if its parent is beyond our rights. */
        if (!is_zombie || parent == self) reached++;
    }
    closedir(processes);
    return reached;
}
