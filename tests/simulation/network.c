#include "simulation/network.h"

#include <stdlib.h>
#include <string.h>

enum { PACKET_LIMIT = 64 << 10, PULL_LIMIT = 20000, MOST_ON_A_WIRE = 4 };

/* A packet, or the news that one has been sent. */
typedef struct event {
    struct event *next;
    int from;
    packet contents; /* no head for news */
    void *token;     /* of a sender whose memory is read only on delivery */
    char bytes[];
} event;

typedef struct {
    event *first, *last;
    int length;
} event_queue;

typedef struct {
    transport base;
    network *owner;
    int rank;
    event_queue arrived;
} end;

struct network {
    int size;
    const int *host_of;
    uint64_t random;
    end *ends;          /* near and far, by rank */
    event_queue *wires; /* by sender and receiver */
    bool *was_used;     /* likewise */
    int *loaded;        /* the wires that are not empty */
    int loaded_count;
    far_traffic *traffic;
};

static void *must_allocate(size_t count, size_t bytes) {
    void *data = calloc(count, bytes);
    if (!data) abort();
    return data;
}

uint64_t network_random(network *self, uint64_t bound) {
    self->random ^= self->random << 13;
    self->random ^= self->random >> 7;
    self->random ^= self->random << 17;
    return (self->random >> 11) % bound;
}

static void push(event_queue *queue, event *added) {
    added->next = NULL;
    *(queue->length++ ? &queue->last->next : &queue->first) = added;
    queue->last = added;
}

static event *pop(event_queue *queue) {
    event *first = queue->first;
    queue->first = first->next;
    queue->length--;
    return first;
}

static bool is_far(const network *self, int one, int other) {
    return self->host_of[one] != self->host_of[other];
}

static void copy_body(event *carried) {
    char *body = carried->bytes + carried->contents.head_bytes;
    if (carried->contents.body_bytes)
        memcpy(body, carried->contents.body, carried->contents.body_bytes);
    carried->contents.body = body;
}

static link_result send_packet(transport *base, int peer, const packet *sent, void *token) {
    end *own = (end *)base;
    network *self = own->owner;
    int index = own->rank * self->size + peer;
    event_queue *wire = &self->wires[index];
    if (self->random && wire->length >= MOST_ON_A_WIRE) return LINK_BUSY;
    event *made = must_allocate(1, sizeof *made + sent->head_bytes + sent->body_bytes);
    *made = (event){
        .from = own->rank, .contents = *sent, .token = network_random(self, 2) ? token : NULL};
    made->contents.head = memcpy(made->bytes, sent->head, sent->head_bytes);
    if (!made->token) copy_body(made);
    if (wire->length == 0) self->loaded[self->loaded_count++] = index;
    push(wire, made);
    if (is_far(self, own->rank, peer)) {
        self->traffic[own->rank].packets++;
        self->traffic[own->rank].bytes += sent->body_bytes;
        self->traffic[own->rank].peers += !self->was_used[index];
    }
    self->was_used[index] = true;
    return made->token ? LINK_TAKEN : LINK_DONE;
}

static void report_done(network *self, int rank, int peer, void *token) {
    event *news = must_allocate(1, sizeof *news);
    news->token = token;
    push(&self->ends[2 * rank + is_far(self, rank, peer)].arrived, news);
}

static void deliver_first(network *self, int index) {
    int to = index % self->size;
    event *carried = pop(&self->wires[index]);
    if (carried->token) {
        copy_body(carried);
        report_done(self, carried->from, to, carried->token);
    }
    push(&self->ends[2 * to + is_far(self, carried->from, to)].arrived, carried);
}

bool network_deliver(network *self) {
    bool had_any = self->loaded_count > 0;
    int kept = 0;
    for (int i = 0; i < self->loaded_count; i++) {
        int index = self->loaded[i];
        while (self->wires[index].length > 0 && network_random(self, 2) == 0)
            deliver_first(self, index);
        if (self->wires[index].length > 0) self->loaded[kept++] = index;
    }
    self->loaded_count = kept;
    return had_any;
}

static bool progress(transport *base) {
    end *own = (end *)base;
    bool had_any = own->arrived.length > 0;
    while (own->arrived.length > 0) {
        event *next = pop(&own->arrived);
        if (next->contents.head) {
            base->events->on_packet(base->user, next->from, &next->contents);
        } else {
            base->events->on_done(base->user, next->token, true);
        }
        free(next);
    }
    return had_any;
}

static bool expose(transport *base, const void *data, size_t bytes, link_ticket *ticket,
                   void **exposure) {
    (void)bytes;
    if (network_random(((end *)base)->owner, 2) == 0) return false;
    ticket->length = sizeof data;
    memcpy(ticket->bytes, (const void *)&data, sizeof data);
    *exposure = base;
    return true;
}

static void conceal(transport *base, void *exposure) { (void)base, (void)exposure; }

static link_result pull(transport *base, int peer, const link_ticket *ticket, size_t offset,
                        void *target, size_t bytes, void *token) {
    end *own = (end *)base;
    const char *source = NULL;
    memcpy((void *)&source, ticket->bytes, sizeof source);
    memcpy(target, source + offset, bytes);
    if (network_random(own->owner, 2) == 0) return LINK_DONE;
    report_done(own->owner, own->rank, peer, token);
    return LINK_TAKEN;
}

static bool arm(transport *base) { return ((end *)base)->arrived.length == 0; }
static void probe(transport *base, int peer) { (void)base, (void)peer; }

static void cut(transport *base, int peer, const char *why) {
    base->events->on_lost(base->user, peer, LOSS_ABRUPT, why);
}

static void leave_to_the_network(transport *base) { (void)base; }

static const link_functions functions = {.send = send_packet,
                                         .expose = expose,
                                         .conceal = conceal,
                                         .pull = pull,
                                         .progress = progress,
                                         .arm = arm,
                                         .probe = probe,
                                         .cut = cut,
                                         .destroy = leave_to_the_network};

network *network_create(const int *host_of, int size, uint64_t seed) {
    size_t count = (size_t)size;
    network *self = must_allocate(1, sizeof *self);
    *self = (network){.size = size,
                      .host_of = host_of,
                      .random = seed * UINT64_C(0x9E3779B97F4A7C15),
                      .ends = must_allocate(2 * count, sizeof(end)),
                      .wires = must_allocate(count * count, sizeof(event_queue)),
                      .was_used = must_allocate(count * count, sizeof(bool)),
                      .loaded = must_allocate(count * count, sizeof(int)),
                      .traffic = must_allocate(count, sizeof(far_traffic))};
    for (int i = 0; i < 2 * size; i++) {
        self->ends[i] = (end){.base = {.functions = &functions,
                                       .packet_limit = PACKET_LIMIT,
                                       .pull_limit = PULL_LIMIT},
                              .owner = self,
                              .rank = i / 2};
    }
    return self;
}

void network_drop_seed(network *self) { self->random = 0; }

static void empty(event_queue *queue) {
    while (queue->length > 0) free(pop(queue));
}

void network_destroy(network *self) {
    for (int i = 0; i < self->loaded_count; i++) empty(&self->wires[self->loaded[i]]);
    for (int i = 0; i < 2 * self->size; i++) empty(&self->ends[i].arrived);
    free(self->ends);
    free(self->wires);
    free(self->was_used);
    free(self->loaded);
    free(self->traffic);
    free(self);
}

transport *network_link(network *self, int rank, bool is_far_end) {
    return &self->ends[2 * rank + is_far_end].base;
}
far_traffic network_traffic_of(const network *self, int rank) { return self->traffic[rank]; }
