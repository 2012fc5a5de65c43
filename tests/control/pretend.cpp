#include "control/pretend.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <string>

namespace {

int machine = 0;
bool among_strangers = false;
int32_t claimed_version = 0;
std::atomic<int> look_ups_to_fail{0};

// Each machine has its own names.
sockaddr_un on_this_machine(const sockaddr *at, socklen_t length) {
    sockaddr_un moved{};
    std::memcpy(&moved, at, length);
    moved.sun_path[1] = static_cast<char>(moved.sun_path[1] + machine);
    return moved;
}

bool is_loopback(const sockaddr *at) {
    if (at->sa_family == AF_INET6) {
        return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6 *>(at)->sin6_addr);
    }
    return ntohl(reinterpret_cast<const sockaddr_in *>(at)->sin_addr.s_addr) >> 24 ==
           IN_LOOPBACKNET;
}

} // namespace

void pretend_machine(int number) { machine = number; }
void pretend_peers_are_another_user() { among_strangers = true; }
void pretend_version(int32_t version) { claimed_version = version; }
void pretend_failed_look_ups(int count) { look_ups_to_fail = count; }

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
extern "C" {

decltype(bind) __real_bind;
decltype(connect) __real_connect;
decltype(getsockopt) __real_getsockopt;
decltype(sendmsg) __real_sendmsg;
decltype(getaddrinfo) __real_getaddrinfo;

int __wrap_bind(int fd, const sockaddr *at, socklen_t length) {
    if (at->sa_family != AF_UNIX) return __real_bind(fd, at, length);
    const sockaddr_un moved = on_this_machine(at, length);
    return __real_bind(fd, reinterpret_cast<const sockaddr *>(&moved), length);
}

int __wrap_connect(int fd, const sockaddr *to, socklen_t length) {
    if (to->sa_family == AF_UNIX) {
        const sockaddr_un moved = on_this_machine(to, length);
        return __real_connect(fd, reinterpret_cast<const sockaddr *>(&moved), length);
    }
    if (is_loopback(to)) return __real_connect(fd, to, length);
    errno = ENETUNREACH;
    return -1;
}

int __wrap_getsockopt(int fd, int level, int name, void *value, socklen_t *length) {
    const int result = __real_getsockopt(fd, level, name, value, length);
    if (among_strangers && name == SO_PEERCRED) static_cast<ucred *>(value)->uid++;
    return result;
}

ssize_t __wrap_sendmsg(int fd, const msghdr *message, int flags) {
    std::string bytes(static_cast<char *>(message->msg_iov->iov_base), message->msg_iov->iov_len);
    if (!claimed_version || bytes[8] != 1) return __real_sendmsg(fd, message, flags);
    const int after_prefix = 24;
    bytes[12] = static_cast<char>(bytes[12] - after_prefix);
    std::memcpy(&bytes[16], &claimed_version, sizeof claimed_version);
    const ssize_t sent = send(fd, bytes.data(), bytes.size() - after_prefix, flags);
    return sent < 0 ? sent : sent + after_prefix;
}

int __wrap_getaddrinfo(const char *host, const char *port, const addrinfo *hints,
                       addrinfo **found) {
    const std::string name = hints->ai_flags & AI_NUMERICHOST ? "" : host;
    while (name == "stuck.test") pause();
    if (name != "late.test") return __real_getaddrinfo(host, port, hints, found);
    return look_ups_to_fail-- > 0 ? EAI_NONAME
                                  : __real_getaddrinfo("127.0.0.1", port, hints, found);
}
}
// NOLINTEND(bugprone-reserved-identifier)
