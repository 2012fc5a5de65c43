#include "launch/roster.h"

#include <errno.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "messages.h"

/* Asks for all interfaces, as torch's store will. The socket never listens. */
static int find_free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) != 0) {
        give_up("cannot find a free port: %s. Name one with --port.", strerror(errno));
    }
    close(fd);
    return ntohs(address.sin_port);
}

static void draw_text(char text[ROSTER_TEXT_CAPACITY]) {
    uint64_t bits[2];
    if (getrandom(bits, sizeof bits, 0) != sizeof bits) {
        give_up("cannot draw a name and a token for the job: %s.", strerror(errno));
    }
    snprintf(text, ROSTER_TEXT_CAPACITY, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
}

roster roster_draw(const launch_plan *plan, int generation) {
    roster drawn = {.generation = generation,
                    .max_restarts = plan->max_restarts,
                    .world_size = plan->ranks,
                    .port = plan->port ? plan->port : find_free_port()};
    draw_text(drawn.name);
    draw_text(drawn.token);
    return drawn;
}
