#include "faults/fault.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <random>

#include "core/layouts.h"
#include "faults/workload.h"
#include "support/census.h"

namespace {

constexpr int most_ranks = 6;
constexpr double hang_seconds = 20;

// What the ranks, and the process that helps the fault along, tell each other.
struct Board {
    std::atomic<pid_t> victim;
    std::atomic<double> strikes_at;
    std::atomic<bool> is_victim_in_call, struck_in_a_call, is_pause_over, is_named_indirectly;
    std::atomic<int> started, ready, errors, wrong_results, wrong_errors;
    std::atomic<uint64_t> results_checked;
    std::atomic<double> failed_at[most_ranks];
};

void await(const std::function<bool()> &is_met) {
    while (!is_met()) sleep_seconds(0.0002);
}

// The kernel's timer finds the victim wherever it is, even if no CPU is free.
void set_off(const Fault &fault, Board &board) {
    static Board *for_handler;
    for_handler = &board;
    signal(SIGUSR1, [](int) {
        for_handler->struck_in_a_call = for_handler->is_victim_in_call.load();
        shut_down_connections();
    });
    const int signals[] = {SIGKILL, SIGSTOP, SIGSTOP, SIGUSR1, SIGSTOP};
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = signals[fault.kind];
    timer_t timer = nullptr;
    ASSERT_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
    const itimerspec once = {{}, {0, std::lround(fault.delay_seconds * 1e9)}};
    board.strikes_at = seconds_now() + fault.delay_seconds;
    timer_settime(timer, 0, &once, nullptr);
}

// For a cut, the victim is stopped only so that it stays where it was while the link goes.
void attend_stopped_victim(const Fault &fault, const Network &network, Board &board) {
    await([&] { return board.strikes_at != 0 && all_threads_are_stopped(board.victim); });
    board.struck_in_a_call = board.is_victim_in_call.load();
    if (fault.kind == PAUSE) sleep_seconds(fault.pause_seconds);
    if (fault.kind == STALL) await([&] { return board.errors == fault.size - 1; });
    if (fault.kind == CUT) network.cut(fault.host_of(fault.victim));
    if (fault.kind == CUT) board.strikes_at = seconds_now();
    kill(board.victim, SIGCONT);
    board.is_pause_over = true;
}

bool is_right_error(const Fault &fault, int rank, const ddp_failure &report) {
    if (fault.kind == PAUSE) return false;
    // The others' reason may have gone with them, behind data that this rank had not read.
    if (fault.kind == STALL && rank == fault.victim && report.status == DDP_ERROR_PEER_LOST)
        return contains(report.message, rank_name(rank) + " itself did not run");
    if (report.status != (fault.kind == STALL ? DDP_ERROR_TIMEOUT : DDP_ERROR_PEER_LOST))
        return false;
    if (report.rank < 0 || !contains(report.message, rank_name(report.rank) + " (")) return false;
    const int victims_host = fault.host_of(fault.victim);
    const bool is_with_victim = fault.host_of(rank) == victims_host;
    switch (fault.kind) {
    case CUT: // each side has lost the other
        return is_with_victim != (fault.host_of(report.rank) == victims_host);
    case RESET: // either end of a connection may be the first to tell
        return report.rank == fault.victim ||
               (fault.host_of(report.rank) != victims_host &&
                contains(report.message, rank_name(fault.victim) + " "));
    default:
        return report.rank == fault.victim;
    }
}

// A timeout in a collective does not follow the chain on into sends and receives, but shows it.
bool names_a_rank_in_a_message(const Fault &fault, const ddp_failure &report) {
    const std::string named = "Rank " + std::to_string(report.rank) + ": in ";
    return fault.kind == STALL && report.status == DDP_ERROR_TIMEOUT &&
           (contains(report.message, named + "recv from") ||
            contains(report.message, named + "send to"));
}

ddp_status work_until_the_end(const Fault &fault, ddp_comm *comm, Workload &workload,
                              Board &board) {
    const bool is_victim = ddp_comm_rank(comm) == fault.victim;
    for (uint64_t number = 0;; number++) {
        ddp_status status = workload.run(number, [&](const Workload::Calls &calls) {
            if (is_victim && number == fault.operation) set_off(fault, board);
            if (is_victim) board.is_victim_in_call = true;
            const ddp_status made = calls();
            if (is_victim) board.is_victim_in_call = false;
            return made;
        });
        if (status != DDP_OK) return status;
        board.results_checked++;
        if (fault.kind != PAUSE || number <= fault.operation) continue;
        int32_t is_over = board.is_pause_over;
        status = ddp_allreduce(comm, &is_over, &is_over, 1, DDP_INT32, DDP_MIN, nullptr, nullptr);
        if (status != DDP_OK || is_over) return status;
    }
}

// Each rank leaves as soon as it has its error, as a program would. That must mislead no other.
void run_rank(const Fault &fault, const Network &network, Board &board, int rank) {
    network.enter(rank, fault.host_ranks);
    setenv("WORLD_SIZE", std::to_string(fault.size).c_str(), 1);
    if (getenv("LOCAL_WORLD_SIZE")) setenv("LOCAL_WORLD_SIZE", getenv("WORLD_SIZE"), 1);
    setenv("LIBDDP_LOG", "off", 1);
    setenv("LIBDDP_HEARTBEAT", fault.kind == CUT || fault.kind == STALL ? "0.4" : "30", 1);
    if (fault.kind == STALL) setenv("LIBDDP_TIMEOUT", is_sanitized ? "3" : "1", 1);
    if (rank == fault.victim) board.victim = getpid();
    const auto meet = [&](std::atomic<int> &count) {
        count++;
        await([&] { return count == fault.size; });
    };
    meet(board.started);
    const OwnedComm comm = create();
    Workload workload(comm, fault.seed);
    meet(board.ready);
    try {
        if (work_until_the_end(fault, comm, workload, board) == DDP_OK) return;
    } catch (const Workload::WrongResult &) {
        board.wrong_results++;
        throw;
    }
    if (fault.kind != STALL || rank != fault.victim) board.failed_at[rank] = seconds_now();
    board.errors++;
    const ddp_failure report = failure_report(comm);
    if (is_right_error(fault, rank, report)) return;
    if (names_a_rank_in_a_message(fault, report)) {
        board.is_named_indirectly = true;
        return;
    }
    board.wrong_errors++;
    ADD_FAILURE() << ddp_status_name(report.status) << " for rank " << report.rank << ": "
                  << report.message;
}

// The caller adopts orphans.
int reap_leftover_processes() {
    int count = 0;
    while (waitpid(-1, nullptr, WNOHANG) > 0) count++;
    return count + (waitpid(-1, nullptr, WNOHANG) == 0);
}

} // namespace

Fault::Fault(uint64_t its_seed, bool can_cut) : seed(its_seed) {
    std::mt19937_64 random(seed);
    const auto pick = [&](int choices) { return static_cast<int>(random() % choices); };
    // Those that make ranks wait are the rarer.
    const FaultKind kinds[] = {KILL,  KILL,  KILL,  KILL,  KILL,  KILL,
                               PAUSE, PAUSE, PAUSE, STALL, RESET, CUT};
    kind = kinds[seed % std::size(kinds)];
    if (kind == CUT && !can_cut) kind = RESET;
    const int hosts = kind < RESET && pick(5) < 2 ? 1 : 2 + pick(Network::host_count - 1);
    host_ranks = hosts == 1 ? 2 + pick(3) : 1 + pick(2);
    size = hosts * host_ranks - (hosts > 1 ? pick(host_ranks) : 0);
    victim = pick(size);
    operation = pick(10);
    delay_seconds = 10e-6 * std::pow(2, pick(70) / 10.0);
    pause_seconds = 1e-3 * std::pow(2, pick(8));
}

std::string Fault::category() const {
    const char *const names[] = {"kill", "pause", "stall", "reset", "cut"};
    return std::string(names[kind]) + (size == host_ranks ? ", one host" : ", several hosts");
}

std::string Fault::describe() const {
    std::ostringstream text;
    text << "seed " << seed << ": " << category() << ": rank " << victim << " of ";
    for (int rank = 0; rank < size; rank++) text << static_cast<char>('a' + host_of(rank));
    text << ", " << std::lround(delay_seconds * 1e6) << " us into operation " << operation;
    return text.str();
}

Outcome run_fault(const Fault &fault, const Network &network) {
    SCOPED_TRACE(fault.describe());
    const Shared<Board> board;
    const bool stops = fault.kind != KILL && fault.kind != RESET;
    const auto body = [&](int rank) {
        if (rank == fault.size) return attend_stopped_victim(fault, network, *board);
        run_rank(fault, network, *board, rank);
    };
    const std::set<int> killed = fault.kind == KILL ? std::set<int>{fault.victim} : std::set<int>{};
    const double start = seconds_now();
    run_processes(fault.size + stops, body, {killed, true, hang_seconds});

    Outcome outcome = {fault.kind == KILL ? board->is_victim_in_call : board->struck_in_a_call,
                       board->is_named_indirectly,
                       board->results_checked,
                       seconds_now() - start >= hang_seconds,
                       board->wrong_results,
                       board->wrong_errors,
                       reap_leftover_processes(),
                       network.sweep_files(),
                       0};
    if (fault.kind == CUT) network.mend(fault.host_of(fault.victim));
    for (const double failed_at : board->failed_at) {
        outcome.seconds_to_error =
            std::max(outcome.seconds_to_error, failed_at - board->strikes_at);
    }
    EXPECT_EQ(outcome.leftover_processes, 0);
    EXPECT_EQ(outcome.leftover_files, 0);
    return outcome;
}
