#include "comm/ballot.h"

#include <string.h>

void paper_copy_members(paper *target, const paper *source, int size) {
    target->accepted_in = source->accepted_in;
    target->furthest = source->furthest;
    memcpy(target->maps, source->maps, map_bytes(size));
}

static bool has_lost(const paper *report, int rank, int size) {
    return report && map_has(report->maps + map_bytes(size), rank);
}

static bool has_lost_a_member(const paper *choice, const paper *report, int size) {
    for (size_t i = 0; report && i < map_bytes(size); i++) {
        if (choice->maps[i] & report->maps[map_bytes(size) + i]) return true;
    }
    return false;
}

/* The last of the members that are cut off from the most others, or -1 if none is. */
static int find_most_isolated(const paper *choice, paper *const *reports, int size) {
    bool has_cut = false;
    for (int rank = 0; rank < size && !has_cut; rank++)
        has_cut = map_has(choice->maps, rank) && has_lost_a_member(choice, reports[rank], size);
    int worst = -1;
    int most = 1;
    for (int rank = 0; has_cut && rank < size; rank++) {
        int cuts = 0;
        for (int other = 0; map_has(choice->maps, rank) && other < size; other++) {
            cuts += map_has(choice->maps, other) &&
                    (has_lost(reports[rank], other, size) || has_lost(reports[other], rank, size));
        }
        if (cuts < most) continue;
        worst = rank;
        most = cuts;
    }
    return worst;
}

void ballot_choose(paper *choice, paper *const *reports, int size) {
    memset(choice->maps, 0, map_bytes(size));
    choice->accepted_in = 0;
    for (int rank = 0; rank < size; rank++) {
        if (reports[rank] && reports[rank]->accepted_in > choice->accepted_in)
            paper_copy_members(choice, reports[rank], size);
    }
    if (choice->accepted_in) return;

    for (int rank = 0; rank < size; rank++) {
        if (reports[rank]) map_flip(choice->maps, rank);
    }
    for (int odd; (odd = find_most_isolated(choice, reports, size)) >= 0;)
        map_flip(choice->maps, odd);
    int furthest = -1;
    for (int rank = 0; rank < size; rank++) {
        if (!reports[rank] || !map_has(choice->maps, rank)) continue;
        if (furthest < 0 || reports[rank]->progress > reports[furthest]->progress) furthest = rank;
    }
    choice->furthest = furthest;
}
