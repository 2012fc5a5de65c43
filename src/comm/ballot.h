/* What the ranks of an election send each other, and how a leader chooses from the reports. */
#ifndef DDP_COMM_BALLOT_H
#define DDP_COMM_BALLOT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { PAPER_INVITATION = 1, PAPER_REPORT, PAPER_PROPOSAL, PAPER_ASSENT } paper_kind;

typedef struct paper {
    uint32_t kind;
    uint32_t round;       /* its leader is this modulo the number of ranks */
    uint32_t accepted_in; /* one more than the round that proposed the members; 0 without any */
    int32_t furthest;     /* of the members */
    int64_t progress;     /* of the sender */
    /* A bit for each rank that is a member, then one for each that the sender cannot reach. */
    unsigned char maps[];
} paper;

static inline size_t map_bytes(int size) { return ((size_t)size + 7) / 8; }
static inline bool map_has(const unsigned char *map, int rank) {
    return map[rank / 8] >> rank % 8 & 1;
}
static inline void map_flip(unsigned char *map, int rank) {
    map[rank / 8] ^= (unsigned char)(1 << rank % 8);
}

static inline size_t paper_bytes(int size) { return sizeof(paper) + 2 * map_bytes(size); }

/* The part that says who the members are. */
static inline size_t verdict_bytes(int size) { return sizeof(paper) + map_bytes(size); }

void paper_copy_members(paper *target, const paper *source, int size);

/* Sets the members of `choice`. `reports` has NULL for a rank that has not reported, or is gone.
 * Members that were once accepted may have been decided on, and so stand. Otherwise they are the
 * ranks that reported, less as many as it takes for all to reach each other. */
void ballot_choose(paper *choice, paper *const *reports, int size);

#endif
