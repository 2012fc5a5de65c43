#include "control/victim.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/text.h"

victim_card victim_card_read(const settings *config) {
    victim_card card = {"", ""};
    const char *rank = getenv("RANK");
    if (!rank || !*config->generation) return card;
    text_copy(card.job, sizeof card.job, config->job);
    text_copy(card.rank, sizeof card.rank, rank);
    return card;
}

void victim_report(const victim_card *card) {
    int fd = *card->job ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0) : -1;
    if (fd < 0) return;
    struct sockaddr_un to = {.sun_family = AF_UNIX};
    char *name = to.sun_path + 1; /* abstract */
    text_append(name, sizeof to.sun_path - 1, "libddp-run-%s", card->job);
    sendto(fd, card->rank, strlen(card->rank), MSG_NOSIGNAL, (const struct sockaddr *)&to,
           (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name)));
    close(fd);
}
