/* Tells `ddp run` that another rank has made this one fail. Victims often exit before the rank that
 * was the cause, and would be blamed for it. */
#ifndef DDP_CONTROL_VICTIM_H
#define DDP_CONTROL_VICTIM_H

#include "base/settings.h"

/* Kept from the time of joining, as the environment may change. Empty under another launcher. */
typedef struct victim_card {
    char job[64];
    char rank[12];
} victim_card;

victim_card victim_card_read(const settings *config);

/* Never waits, and fails silently. */
void victim_report(const victim_card *card);

#endif
