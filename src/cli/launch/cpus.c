#include "launch/cpus.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CPUS = 8192 };

typedef struct {
    cpu_set_t sets[MOST_CPUS / CPU_SETSIZE];
} cpu_mask;

/* Reads up to two numbers from a file's first line. Missing ones, and "max", give 0. */
static void read_numbers(const char *folder, const char *name, long numbers[2]) {
    char path[PATH_MAX + 32], line[64] = "", *rest = NULL;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (file) {
        if (!fgets(line, sizeof line, file)) line[0] = '\0';
        fclose(file);
    }
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
}

/* In whole CPUs, at least 1; LONG_MAX without a quota. */
static long quota_of(const char *folder) {
    long quota[2], period[2];
    read_numbers(folder, "cpu.max", quota);
    if (quota[0] <= 0) {
        read_numbers(folder, "cpu.cfs_quota_us", quota);
        read_numbers(folder, "cpu.cfs_period_us", period);
        quota[1] = period[0];
    }
    if (quota[0] <= 0 || quota[1] <= 0) return LONG_MAX;
    return quota[0] > quota[1] ? quota[0] / quota[1] : 1;
}

/* Walking up also finds a container's own group, which it sees as the root. */
static long least_quota_from(const char *mount, const char *group) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s/", mount, group);
    long least = LONG_MAX;
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = '\0';
        long quota = quota_of(folder);
        if (quota < least) least = quota;
    }
    return least;
}

/* Takes a line's "controllers" field; cgroup v2 leaves it empty. */
static const char *cpu_controller_mount(char *controllers) {
    if (!*controllers) return "/sys/fs/cgroup";
    for (const char *name; (name = strsep(&controllers, ","));) {
        if (strcmp(name, "cpu") == 0) return "/sys/fs/cgroup/cpu";
    }
    return NULL;
}

static long cgroup_quota(void) {
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return LONG_MAX;
    long least = LONG_MAX;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        const char *mount = group ? cpu_controller_mount(controllers) : NULL;
        long quota = mount ? least_quota_from(mount, group) : LONG_MAX;
        if (quota < least) least = quota;
    }
    fclose(file);
    return least;
}

int cpus_usable(void) {
    cpu_mask allowed;
    if (sched_getaffinity(0, sizeof allowed, allowed.sets) != 0) return 1;
    int count = CPU_COUNT_S(sizeof allowed, allowed.sets);
    long quota = cgroup_quota();
    return quota < count ? (int)quota : count;
}

bool cpus_pin(int rank, int ranks) {
    cpu_mask mask;
    if (sched_getaffinity(0, sizeof mask, mask.sets) != 0) return false;
    int count = CPU_COUNT_S(sizeof mask, mask.sets);
    int share = count > ranks ? count / ranks : 1;
    int first = rank * share % count;
    for (int cpu = 0, seen = 0; cpu < MOST_CPUS; cpu++) {
        if (!CPU_ISSET_S(cpu, sizeof mask, mask.sets)) continue;
        if (seen < first || seen >= first + share) CPU_CLR_S(cpu, sizeof mask, mask.sets);
        seen++;
    }
    return sched_setaffinity(0, sizeof mask, mask.sets) == 0;
}
