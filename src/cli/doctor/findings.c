#include "doctor/findings.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "messages.h"

enum { MOST_HOSTS_IN_FULL = 8, MOST_PROBLEMS_SHOWN = 32, SLOWER_BY = 4 };

static const char *name_of(const findings *self, int host) {
    const char *name = self->pairs[host].theirs.name;
    return *name ? name : "name unknown";
}

void findings_add_host(findings *self, int host, int ranks) {
    const host_facts *facts = &self->pairs[host].theirs;
    show("host %d (%s): %d rank%s, first rank %d", host, name_of(self, host), ranks,
         ranks == 1 ? "" : "s", self->pairs[host].ranks[1]);
    if (!*facts->name) return;
    if (!facts->has_shared_memory) {
        self->problems++;
        show("PROBLEM: shared memory fails on host %d. Its ranks' output has the cause.", host);
    }
    for (int other = 0; other < host; other++) {
        if (strcmp(name_of(self, other), facts->name) != 0) continue;
        show("note: hosts %d and %d have one name, yet use the network. To share memory, ranks "
             "need one user and one network namespace, and no lower LIBDDP_HOST_RANKS.",
             other, host);
        return;
    }
}

static const char *diagnosis(int verdict) {
    if (verdict == PATH_LOSES_LARGE) {
        return "pass small messages but not large ones. Give the interfaces and switches between "
               "them the same MTU.";
    }
    if (verdict == PATH_CORRUPTS)
        return "got other bytes than were sent. Check their memory and network cards, and do not "
               "train on them.";
    return "joined, but cannot exchange data. Every rank must reach every other: open a range of "
           "ports in the firewalls and give it in LIBDDP_PORTS, or name a network that all hosts "
           "share in LIBDDP_INTERFACE.";
}

static void add_speed(findings *self, int one, int other, const path_result *result) {
    float speed = result->megabytes_per_second;
    if (self->hosts <= MOST_HOSTS_IN_FULL) {
        show("hosts %d and %d: round trip %.0f us, %.1f MB/s each way", one, other,
             result->microseconds, speed);
    }
    if (speed > self->fastest) self->fastest = speed;
    if (self->slowest > 0 && speed >= self->slowest) return;
    self->slowest = speed;
    self->slowest_pair[0] = one;
    self->slowest_pair[1] = other;
}

void findings_add_path(findings *self, int one, int other, const path_result *result) {
    /* The lower host speaks for a pair, except that only a receiver sees wrong bytes. */
    if (one > other && result->verdict != PATH_CORRUPTS) return;
    if (result->verdict == PATH_WORKS) {
        add_speed(self, one, other, result);
    } else if (result->verdict != PATH_UNKNOWN && ++self->problems <= MOST_PROBLEMS_SHOWN) {
        show("PROBLEM: hosts %d (%s) and %d (%s) %s", one, name_of(self, one), other,
             name_of(self, other), diagnosis(result->verdict));
        if (*result->error) show("  %.*s", (int)sizeof result->error, result->error);
    }
}

void findings_close(const findings *self) {
    if (self->hosts > MOST_HOSTS_IN_FULL && self->fastest > 0) {
        show("pairs that work: %.1f to %.1f MB/s each way", self->slowest, self->fastest);
    }
    if (self->slowest * SLOWER_BY < self->fastest) {
        int one = self->slowest_pair[0], other = self->slowest_pair[1];
        show("note: hosts %d (%s) and %d (%s) are %.0f times slower than the fastest pair, and set "
             "the job's pace. Check their links and load, or name a faster network in "
             "LIBDDP_INTERFACE.",
             one, name_of(self, one), other, name_of(self, other), self->fastest / self->slowest);
    }
    if (self->problems > 0)
        show("%d problem%s found.", self->problems, self->problems == 1 ? "" : "s");
}
