#include "doctor/pairs.h"

#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"
#include "seconds.h"

/* A probe is many times the largest packet of any network. */
enum { PROBE_BYTES = 64 << 10, BULK_BYTES = 1 << 20, ROUND_TRIPS = 20 };

static const double seconds_of_bulk = 0.1;

static bool passes(pair *self, ddp_status status, int verdict) {
    if (status == DDP_OK) return true;
    self->result.verdict = verdict;
    /* A timeout adds nothing, and its advice is for a training job. */
    const char *cause =
        status == DDP_ERROR_TIMEOUT ? "Nothing came within the timeout." : ddp_last_error();
    snprintf(self->result.error, sizeof self->result.error, "%s", cause);
    ddp_comm_destroy(self->comm);
    self->comm = NULL;
    return false;
}

static unsigned char pattern(size_t at) { return (unsigned char)(at % 251); }

/* Each side fills its own half of the buffer and gets the other. */
static unsigned char *make_halves(const pair *self, size_t bytes) {
    unsigned char *both = allocate(2, bytes);
    size_t own = (size_t)ddp_comm_rank(self->comm) * bytes;
    for (size_t i = own; i < own + bytes; i++) both[i] = pattern(i);
    return both;
}

static bool swap_halves(pair *self, unsigned char *both, size_t bytes,
                        const ddp_call_options *options) {
    const unsigned char *own = both + (size_t)ddp_comm_rank(self->comm) * bytes;
    return passes(self, ddp_allgather(self->comm, own, both, bytes, DDP_UINT8, options, NULL),
                  PATH_LOSES_LARGE);
}

static void check_and_free(pair *self, unsigned char *both, size_t bytes) {
    for (size_t i = 0; i < 2 * bytes && self->comm; i++) {
        if (both[i] != pattern(i)) self->result.verdict = PATH_CORRUPTS;
    }
    free(both);
}

static void *reach(void *argument) {
    pair *self = argument;
    host_facts facts[2];
    if (!passes(self, ddp_comm_subset(self->world, self->ranks, 2, &self->comm), PATH_CLOSED) ||
        !passes(self,
                ddp_allgather(self->comm, self->ours, facts, sizeof *facts, DDP_UINT8, NULL, NULL),
                PATH_CLOSED)) {
        return NULL;
    }
    self->theirs = facts[1 - ddp_comm_rank(self->comm)];
    self->theirs.name[sizeof self->theirs.name - 1] = '\0';
    self->result.verdict = PATH_WORKS;
    unsigned char *both = make_halves(self, PROBE_BYTES);
    /* A path may lose large packets in one direction only. */
    if (swap_halves(self, both, PROBE_BYTES, NULL))
        passes(self, ddp_barrier(self->comm, NULL, NULL), PATH_LOSES_LARGE);
    check_and_free(self, both, PROBE_BYTES);
    return NULL;
}

static bool time_round_trips(pair *self, const ddp_call_options *patient) {
    int other = 1 - ddp_comm_rank(self->comm);
    double least = INFINITY;
    for (int trip = 0; trip < ROUND_TRIPS; trip++) {
        double started = seconds_now();
        ddp_status status = DDP_OK;
        for (int leg = 0; leg < 2 && status == DDP_OK; leg++) {
            char ball = 0;
            status = leg == other
                         ? ddp_recv(self->comm, &ball, 1, DDP_UINT8, other, 0, NULL, patient, NULL)
                         : ddp_send(self->comm, &ball, 1, DDP_UINT8, other, 0, patient, NULL);
        }
        if (!passes(self, status, PATH_CLOSED)) return false;
        double seconds = seconds_now() - started;
        if (seconds < least) least = seconds;
    }
    self->result.microseconds = (float)(least * 1e6); /* true for the side that sends first */
    return true;
}

static void time_bulk(pair *self) {
    unsigned char *both = make_halves(self, BULK_BYTES);
    double started = seconds_now(), seconds = 0;
    for (int swaps = 1; seconds < seconds_of_bulk && swap_halves(self, both, BULK_BYTES, NULL);
         swaps++) {
        seconds = seconds_now() - started;
        ddp_status status =
            ddp_allreduce(self->comm, &seconds, &seconds, 1, DDP_FLOAT64, DDP_MAX, NULL, NULL);
        if (!passes(self, status, PATH_LOSES_LARGE)) break;
        self->result.megabytes_per_second = (float)(swaps * (BULK_BYTES / 1e6) / seconds);
    }
    check_and_free(self, both, BULK_BYTES);
}

void pairs_test(pair *pairs, int hosts, int own_host, const ddp_call_options *patient) {
    /* All at once, so that a host that cannot be reached makes none of the others late. */
    pthread_t *threads = allocate(hosts, sizeof *threads);
    for (int host = 0; host < hosts; host++) {
        int error =
            host == own_host ? 0 : pthread_create(&threads[host], NULL, reach, &pairs[host]);
        if (error) give_up("cannot start a thread: %s. Raise `ulimit -u`.", strerror(error));
    }
    for (int host = 0; host < hosts; host++) {
        if (host != own_host) pthread_join(threads[host], NULL);
    }
    free(threads);

    /* In each round a host has one partner: their numbers add up to the round's. */
    for (int round = 0; round < hosts; round++) {
        pair *next = &pairs[(round - own_host + hosts) % hosts];
        if (next->comm && time_round_trips(next, patient)) time_bulk(next);
    }
}
