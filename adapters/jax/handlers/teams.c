#include "teams.h"

#include <stdlib.h>

#include "gradient_set.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_left = PTHREAD_COND_INITIALIZER;
static team *teams;
static int64_t last_number;

int64_t ddp_jax_borrow(ddp_comm *comm) {
    team *self = malloc(sizeof *self);
    if (!self) return 0;
    pthread_mutex_lock(&lock);
    int64_t number = ++last_number;
    *self =
        (team){.number = number, .comm = comm, .turn = PTHREAD_MUTEX_INITIALIZER, .next = teams};
    teams = self;
    pthread_mutex_unlock(&lock);
    return number;
}

void ddp_jax_give_back(ddp_comm *comm) {
    pthread_mutex_lock(&lock);
    team **link = &teams;
    while (*link && (*link)->comm != comm) link = &(*link)->next;
    team *self = *link;
    if (self) *link = self->next;
    bool is_in_use = self && self->users > 0;
    pthread_mutex_unlock(&lock);
    if (!self) return;

    if (is_in_use) lib.ddp_comm_abort(comm, "it was closed while JAX was using it");
    pthread_mutex_lock(&lock);
    while (self->users > 0) pthread_cond_wait(&has_left, &lock);
    pthread_mutex_unlock(&lock);
    gradient_sets_destroy(self->sets);
    lib.ddp_group_destroy(self->group);
    lib.ddp_mem_free(self->pack);
    free(self);
}

team *team_enter(int64_t number) {
    pthread_mutex_lock(&lock);
    team *self = teams;
    while (self && self->number != number) self = self->next;
    if (self) self->users++;
    pthread_mutex_unlock(&lock);
    if (self) pthread_mutex_lock(&self->turn);
    return self;
}

void team_leave(team *self) {
    pthread_mutex_unlock(&self->turn);
    pthread_mutex_lock(&lock);
    if (--self->users == 0) pthread_cond_broadcast(&has_left);
    pthread_mutex_unlock(&lock);
}
