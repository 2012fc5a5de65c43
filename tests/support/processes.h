// Runs a test body on N real processes, and reports each rank's failures in the calling test.
#ifndef DDP_TESTS_SUPPORT_PROCESSES_H
#define DDP_TESTS_SUPPORT_PROCESSES_H

#include <sys/types.h>

#include <functional>
#include <set>
#include <string>

struct ProcessOptions {
    std::set<int> killed;          // ranks that are expected to end by SIGKILL
    bool launcher = true;          // give each rank the variables that `ddp run` would
    double deadline_seconds = 120; // after which all are killed and the test fails
};

// Forks the ranks from a process that must have one thread. Inherited launcher and LIBDDP_*
// variables are removed, and DDP_TEST_TRANSPORT becomes LIBDDP_TRANSPORT. Any EXPECT, ASSERT,
// exception, crash or sanitizer report fails the test.
void run_processes(int size, const std::function<void(int rank)> &body,
                   const ProcessOptions &options = {});

// Lets ranks order their steps without the library under test. Make it before run_processes.
class Latch {
  public:
    explicit Latch(int count = 1);
    ~Latch();
    Latch(const Latch &) = delete;
    Latch &operator=(const Latch &) = delete;
    void count_down() const;
    bool is_open() const;
    void wait() const;

  private:
    int *remaining_;
};

bool all_threads_are_stopped(pid_t pid);

// Stops every thread of this process while a forked child runs the function.
void stop_while(const std::function<void()> &meanwhile);

void sleep_seconds(double seconds);

// For messages: EXPECT_PRED2(contains, ddp_last_error(), "rank 1").
bool contains(const std::string &text, const std::string &part);

#endif
