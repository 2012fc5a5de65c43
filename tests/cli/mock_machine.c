/* Preloaded: a machine of 32 CPUs whose cgroup files lie under the working directory. */
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

/* NOLINTBEGIN: these signatures are glibc's. */
int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *cpus) {
    (void)pid;
    CPU_ZERO_S(size, cpus);
    for (int cpu = 0; cpu < 32; cpu++) CPU_SET_S(cpu, size, cpus);
    return 0;
}

FILE *fopen(const char *path, const char *mode) {
    __typeof__(fopen) *real = dlsym(RTLD_NEXT, "fopen");
    return real(path[0] == '/' && strstr(path, "/cgroup") ? path + 1 : path, mode);
}
/* NOLINTEND */
