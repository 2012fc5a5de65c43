#include "engine/p2p/testimony.h"

#include "base/text.h"

void testimony_init(testimony *self, const collective *call, const team *ranks) {
    self->usual = (witness){call->signature, ranks->rank, 1};
    self->balance =
        collective_is_varied(call) ? collective_balance(call, ranks->rank, ranks->size) : 0;
    self->slowest = (pace){call->waited, ranks->rank};
    self->is_withdrawn = call->is_withdrawn;
    self->lacks_pack = false;
    self->is_divided = false;
    text_copy(self->usual_label, sizeof self->usual_label, call->label);
}

size_t testimony_bytes(const testimony *self) {
    if (self->is_divided) return sizeof *self;
    return offsetof(testimony, usual_label) + strlen(self->usual_label) + 1;
}

static bool is_plausible(const witness *who, const team *ranks) {
    return who->rank >= 0 && who->rank < ranks->size && who->count > 0 && who->count <= ranks->size;
}

bool testimony_check(testimony *self, size_t bytes, const team *ranks) {
    if (bytes <= offsetof(testimony, usual_label) || !is_plausible(&self->usual, ranks))
        return false;
    if (self->slowest.rank < 0 || self->slowest.rank >= ranks->size) return false;
    ((char *)self)[bytes - 1] = '\0';
    self->usual_label[LABEL_CAPACITY - 1] = '\0';
    return !self->is_divided || (bytes == sizeof *self && is_plausible(&self->odd, ranks));
}

typedef struct {
    witness who;
    const char *label;
} side;

/* A valid call comes before a refused one, then that of more ranks, then that of the first. */
static bool goes_before(const witness *one, const witness *other) {
    bool is_refused = one->signature.kind == COLLECTIVE_REFUSED;
    if (is_refused != (other->signature.kind == COLLECTIVE_REFUSED)) return !is_refused;
    return one->count != other->count ? one->count > other->count : one->rank < other->rank;
}

static void add_side(side *sides, int *count, const witness *who, const char *label) {
    for (side *known = sides; known < sides + *count; known++) {
        if (!signature_equals(&known->who.signature, &who->signature)) continue;
        known->who.count += who->count;
        if (who->rank < known->who.rank)
            *known = (side){{who->signature, who->rank, known->who.count}, label};
        return;
    }
    sides[(*count)++] = (side){*who, label};
}

static side take_first(side *sides, int *count) {
    side *first = sides;
    for (side *each = sides; each < sides + *count; each++) {
        if (goes_before(&each->who, &first->who)) first = each;
    }
    side taken = *first;
    *first = sides[--*count];
    return taken;
}

void testimony_merge(testimony *self, const testimony *other) {
    side sides[4];
    int count = 0;
    const testimony *both[] = {self, other};
    for (int i = 0; i < 2; i++) {
        add_side(sides, &count, &both[i]->usual, both[i]->usual_label);
        if (both[i]->is_divided) add_side(sides, &count, &both[i]->odd, both[i]->odd_label);
    }
    self->balance += other->balance;
    self->slowest = pace_of_slower(self->slowest, other->slowest);
    self->is_withdrawn |= other->is_withdrawn;
    self->lacks_pack |= other->lacks_pack;
    side usual = take_first(sides, &count);
    char label[LABEL_CAPACITY];
    text_copy(label, sizeof label, usual.label);
    self->is_divided = count > 0;
    if (self->is_divided) {
        side odd = take_first(sides, &count);
        self->odd = odd.who;
        if (odd.label != self->odd_label) text_copy(self->odd_label, LABEL_CAPACITY, odd.label);
    }
    self->usual = usual.who;
    text_copy(self->usual_label, LABEL_CAPACITY, label);
}
