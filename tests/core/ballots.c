#include "core/ballots.h"

#include <stdlib.h>

#include "comm/ballot.h"

static paper *make_paper(const test_report *report, int size) {
    paper *made = calloc(1, paper_bytes(size));
    if (!made) abort();
    made->progress = report->progress;
    made->accepted_in = report->accepted_in;
    made->maps[0] = report->accepted;
    made->maps[1] = report->lost;
    return made;
}

test_choice choose_from(const test_report *reports, int size) {
    paper *papers[8] = {0};
    for (int rank = 0; rank < size; rank++) {
        if (reports[rank].has_reported) papers[rank] = make_paper(&reports[rank], size);
    }
    paper *choice = make_paper(&(test_report){0}, size);
    ballot_choose(choice, papers, size);
    const test_choice chosen = {choice->maps[0], choice->furthest};
    free(choice);
    for (int rank = 0; rank < size; rank++) free(papers[rank]);
    return chosen;
}
