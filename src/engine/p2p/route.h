/* The way of a pipeline's piece between the hosts.
 *
 * The hosts form groups. In each, one host is the piece's relay: it hears the others of its group,
 * and speaks for them to the owner, which is the relay of its own. A few hosts are one group. With
 * many there are as many groups as hosts in each, so that a host talks to few others, in messages
 * that stay large. */
#ifndef DDP_ENGINE_P2P_ROUTE_H
#define DDP_ENGINE_P2P_ROUTE_H

#include "engine/p2p/channel.h"

typedef struct host_range {
    int first, count;
} host_range;

static inline int route_group_of(const plan *chosen, int host) {
    return ((host + 1) * chosen->groups - 1) / chosen->hosts->host_count;
}

static inline host_range route_hosts_of(const plan *chosen, int group) {
    int first = group * chosen->hosts->host_count / chosen->groups;
    return (host_range){first, (group + 1) * chosen->hosts->host_count / chosen->groups - first};
}

static inline int route_relay_of(const plan *chosen, const piece *part, int group) {
    if (route_group_of(chosen, part->owner_host) == group) return part->owner_host;
    host_range members = route_hosts_of(chosen, group);
    int place = part->owner_host % members.count;
    /* A root's link carries all of the data already. */
    int root = part->source != EVERY_RANK ? part->source : part->target;
    if (root != EVERY_RANK && chosen->hosts->host_of[root] == members.first + place)
        place = (place + 1) % members.count;
    return members.first + place;
}

/* The next host on the way to the owner; for the owner, itself. */
static inline int route_parent_of(const plan *chosen, const piece *part, int host) {
    int relay = route_relay_of(chosen, part, route_group_of(chosen, host));
    return host == relay ? part->owner_host : relay;
}

/* How many hosts have this one as their parent. */
static inline int route_child_count(const plan *chosen, const piece *part, int host) {
    int group = route_group_of(chosen, host);
    if (host != route_relay_of(chosen, part, group)) return 0;
    int of_own_group = route_hosts_of(chosen, group).count - 1;
    return host == part->owner_host ? of_own_group + chosen->groups - 1 : of_own_group;
}

/* Those of its group come first, then the other groups' relays, each in the order of the hosts. */
static inline int route_child_at(const plan *chosen, const piece *part, int host, int index) {
    int group = route_group_of(chosen, host);
    host_range members = route_hosts_of(chosen, group);
    if (index < members.count - 1) return members.first + index + (members.first + index >= host);
    index -= members.count - 1;
    return route_relay_of(chosen, part, index + (index >= group));
}

#endif
