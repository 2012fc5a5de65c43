// A relay between a worker and a server changes one byte, at every few places of the conversation
// in turn. Neither end may crash or hang, and the server goes on serving.
#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <memory>
#include <thread>

#include "strategies/servers.h"
#include "support/captured_log.h"

namespace {

class DamagingRelay {
  public:
    enum Direction { to_server, to_worker };

    DamagingRelay(const std::string &server, Direction direction, size_t place) {
        sockaddr_in at{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
        socklen_t length = sizeof at;
        EXPECT_EQ(bind(listener_, reinterpret_cast<sockaddr *>(&at), length), 0);
        listen(listener_, 1);
        getsockname(listener_, reinterpret_cast<sockaddr *>(&at), &length);
        address = "127.0.0.1:" + std::to_string(ntohs(at.sin_port));
        at.sin_port = htons(std::stoi(server.substr(server.find(':') + 1)));
        thread_ = std::thread([=] {
            for (size_t damaged = place; relay(at, direction, damaged);) damaged = SIZE_MAX;
        });
    }
    ~DamagingRelay() {
        stop();
        close(listener_);
    }
    void stop() {
        shutdown(listener_, SHUT_RDWR);
        if (thread_.joinable()) thread_.join();
    }

    std::string address;
    size_t relayed[2] = {0, 0};

  private:
    bool relay(sockaddr_in server, Direction direction, size_t place) {
        pollfd ends[] = {{accept(listener_, nullptr, nullptr), POLLIN, 0}, {-1, POLLIN, 0}};
        if (ends[0].fd < 0) return false;
        ends[1].fd = socket(AF_INET, SOCK_STREAM, 0);
        bool is_open = !connect(ends[1].fd, reinterpret_cast<sockaddr *>(&server), sizeof server);
        while (is_open && poll(ends, 2, -1) > 0) {
            const int from = ends[0].revents ? to_server : to_worker;
            unsigned char bytes[4096];
            const ssize_t count = read(ends[from].fd, bytes, sizeof bytes);
            if (!(is_open = count > 0)) break;
            const size_t at = place - relayed[from];
            if (from == direction && at < static_cast<size_t>(count))
                bytes[at] ^= place % 3 ? 1 << place % 7 : 0xFF;
            relayed[from] += count;
            send(ends[1 - from].fd, bytes, count, MSG_NOSIGNAL);
        }
        for (const pollfd &end : ends) close(end.fd);
        return true;
    }

    int listener_ = socket(AF_INET, SOCK_STREAM, 0);
    std::thread thread_;
};

// Every kind of request, on a communicator of its own. Gives the error's message, if there is one.
std::string converse(const std::string &server, double timeout) {
    auto alone = sized<ddp_comm_options>();
    alone.timeout_seconds = timeout;
    const Comm comm(&alone);
    ddp_buckets_options options = parameter_server(1);
    options.servers = server.c_str();
    ddp_buckets *set = nullptr;
    REQUIRE_OK(ddp_buckets_create(comm, &options, &set));
    const std::shared_ptr<ddp_buckets> owner(set, ddp_buckets_destroy);
    try {
        REQUIRE_OK(Set::declare(set, "t", 3, DDP_FLOAT32));
        REQUIRE_OK(ddp_buckets_commit(set));
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        REQUIRE_OK(ddp_buckets_ready(set, 0));
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        const ddp_optimizer group = adam(DDP_ADAM, 0.1);
        REQUIRE_OK(ddp_buckets_update(set, &group, 1, nullptr, nullptr));
        std::vector<float> master(3), first(3);
        auto state = sized<ddp_optimizer_state>();
        state.master = master.data();
        state.first_moment = first.data();
        REQUIRE_OK(ddp_buckets_gather_state(set, 0, &state));
        state.updates = 1;
        REQUIRE_OK(ddp_buckets_load_state(set, 0, &state));
        REQUIRE_OK(ddp_buckets_settle(set));
    } catch (const std::runtime_error &error) {
        return error.what();
    }
    return "";
}

TEST(ServerMessages, DamageEndsInAnErrorThatNamesTheServer) {
    run_processes(1, [](int) {
        const CapturedLog log;
        auto options = sized<ddp_server_options>();
        options.address = "127.0.0.1:0";
        ddp_server *server = nullptr;
        REQUIRE_OK(ddp_server_create(&options, &server));
        const std::string address = ddp_server_address(server);
        DamagingRelay harmless(address, DamagingRelay::to_server, SIZE_MAX);
        EXPECT_EQ(converse(harmless.address, 60), "");
        harmless.stop();
        for (auto direction : {DamagingRelay::to_server, DamagingRelay::to_worker}) {
            int malformed = 0;
            for (size_t place = 0; place < harmless.relayed[direction]; place += 7) {
                const DamagingRelay relay(address, direction, place);
                const std::string error = converse(relay.address, 0.2);
                EXPECT_TRUE(error.empty() || contains(error, "server")) << error;
                malformed += contains(error, "malformed");
            }
            EXPECT_GT(malformed, 0);
        }
        EXPECT_EQ(converse(address, 60), "");
        REQUIRE_OK(ddp_server_destroy(server));
    });
}

} // namespace
