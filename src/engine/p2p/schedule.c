/* The steps of the opening. Each host's first rank, its leader, hears its other ranks. The leaders
 * then double what they know in each step; where the hosts are not a power of two, some pairs of
 * them act as one. The result goes back the same way. */
#include <stdlib.h>

#include "engine/p2p/channel.h"

typedef struct {
    const topology *hosts;
    int pairs; /* the first 2 * pairs hosts take one seat for every two */
    exchange *steps;
    int count;
} writer;

static int first_host_of(const writer *self, int seat) {
    return seat < self->pairs ? 2 * seat : seat + self->pairs;
}

static rank_range range_of_hosts(const writer *self, int first, int end) {
    return (rank_range){self->hosts->start[first], self->hosts->start[end]};
}

static rank_range range_of_seats(const writer *self, int first, int count) {
    return range_of_hosts(self, first_host_of(self, first), first_host_of(self, first + count));
}

static int leader_of(const writer *self, int host) {
    return topology_rank_at(self->hosts, host, 0);
}

static void add(writer *self, exchange step) { self->steps[self->count++] = step; }

static void add_report(writer *self, int to, rank_range own, rank_range all) {
    add(self, (exchange){.peer = to,
                         .gives = true,
                         .takes = true,
                         .takes_result = true,
                         .given = own,
                         .taken = all});
}

static void add_steps_between_hosts(writer *self, int host, int seats, rank_range all) {
    bool is_paired = host < 2 * self->pairs;
    if (is_paired && host % 2 == 1) {
        add_report(self, leader_of(self, host - 1), range_of_hosts(self, host, host + 1), all);
        return;
    }
    if (is_paired) {
        add(self, (exchange){.peer = leader_of(self, host + 1),
                             .takes = true,
                             .taken = range_of_hosts(self, host + 1, host + 2)});
    }
    int seat = is_paired ? host / 2 : host - self->pairs;
    for (int distance = 1; distance < seats; distance *= 2) {
        int other = seat ^ distance;
        add(self, (exchange){.peer = leader_of(self, first_host_of(self, other)),
                             .gives = true,
                             .takes = true,
                             .given = range_of_seats(self, seat & -distance, distance),
                             .taken = range_of_seats(self, other & -distance, distance)});
    }
    if (is_paired)
        add(self, (exchange){.peer = leader_of(self, host + 1), .gives = true, .given = all});
}

exchange *schedule_make(const team *ranks, int *count) {
    const topology *hosts = &ranks->hosts;
    int host = hosts->host_of[ranks->rank];
    int own = hosts->position[ranks->rank];
    int end = hosts->start[host + 1];
    bool leads = own == hosts->start[host];
    int doublings = 31 - __builtin_clz((unsigned)hosts->host_count);
    int most_steps = leads ? 2 * (end - own) + doublings : 1;
    writer self = {hosts, hosts->host_count - (1 << doublings),
                   calloc((size_t)most_steps, sizeof(exchange)), 0};
    if (!self.steps) return NULL;

    const rank_range all = {0, ranks->size};
    if (!leads) add_report(&self, leader_of(&self, host), (rank_range){own, own + 1}, all);
    for (int other = own + 1; leads && other < end; other++) {
        add(&self,
            (exchange){.peer = hosts->by_host[other], .takes = true, .taken = {other, other + 1}});
    }
    if (leads) add_steps_between_hosts(&self, host, 1 << doublings, all);
    for (int other = own + 1; leads && other < end; other++) {
        add(&self, (exchange){.peer = hosts->by_host[other], .gives = true, .given = all});
    }
    *count = self.count;
    return self.steps;
}
