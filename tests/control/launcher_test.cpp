// Launchers' variables and the options that replace them. tests/launchers runs the real programs.
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "control/joining.h"
#include "control/pretend.h"

namespace {

using std::to_string;

Variables by_hand(int rank, int size, const std::string &job) {
    return {{"RANK", to_string(rank)},
            {"WORLD_SIZE", to_string(size)},
            {"MASTER_ADDR", "localhost"},
            {"MASTER_PORT", job}};
}

Variables torchrun(int rank, int size, const std::string &job) {
    Variables variables = by_hand(rank, size, "29500");
    variables.insert({{"LOCAL_WORLD_SIZE", to_string(size)},
                      {"TORCHELASTIC_RUN_ID", job},
                      {"TORCHELASTIC_RESTART_COUNT", "0"}});
    return variables;
}

Variables open_mpi(int rank, int size, const std::string &job) {
    return {{"OMPI_COMM_WORLD_RANK", to_string(rank)},
            {"OMPI_COMM_WORLD_SIZE", to_string(size)},
            {"OMPI_COMM_WORLD_LOCAL_SIZE", to_string(size)},
            {"PMIX_NAMESPACE", "prterun-host-" + job + "@1"}};
}

Variables hydra(int rank, int size, const std::string &) {
    return {{"PMI_RANK", to_string(rank)},
            {"PMI_SIZE", to_string(size)},
            {"MPI_LOCALRANKID", to_string(rank)},
            {"MPI_LOCALNRANKS", to_string(size)}};
}

Variables srun(int rank, int size, const std::string &job) {
    return {{"SLURM_PROCID", to_string(rank)},
            {"SLURM_STEP_NUM_TASKS", to_string(size)},
            {"SLURM_STEP_NUM_NODES", "1"},
            {"SLURM_NTASKS", "99"},
            {"SLURM_JOB_ID", "7"},
            {"SLURM_STEP_ID", job}};
}

Variables with(Variables variables, const Variables &changes) {
    for (const auto &[name, value] : changes) variables[name] = value;
    return variables;
}

void run_with(const Variables &variables, const std::function<void()> &body) {
    run_processes(
        1,
        [&](int) {
            set_variables(variables);
            setenv("LIBDDP_TIMEOUT", "2", 1);
            body();
        },
        without_launcher());
}

void expect_refused(const Variables &variables, ddp_status status, const std::string &part,
                    const ddp_comm_options &options = {}) {
    run_with(variables, [&] { expect_failure(try_join(options), status, {part}); });
}

// Each job's rank 0 waits while the other job's rank 1 is the only one there is to take.
void expect_two_jobs_apart(const std::function<Variables(int rank, int job)> &variables_of) {
    const Latch waited(2);
    const auto body = [&](int process) {
        const int job = process / 2;
        const int rank = process % 2;
        set_variables(variables_of(rank, job));
        if (rank != job) waited.wait();
        int ticks = 0;
        std::function<bool()> on_tick = [&] {
            if (rank == job && ++ticks == 2) waited.count_down();
            return false;
        };
        expect_join(rank, 2, with_ticks({}, on_tick), job);
        if (rank == job && ticks < 2) waited.count_down();
    };
    run_processes(4, body, without_launcher());
}

TEST(Launcher, EachKindGivesRankAndSize) {
    const std::string job = unique_number();
    for (const auto launcher : {by_hand, torchrun, open_mpi, hydra, srun}) {
        const auto body = [&](int rank) {
            set_variables(launcher(rank, 3, job));
            expect_join(rank, 3);
        };
        run_processes(3, body, without_launcher());
    }
}

TEST(Launcher, NoneMeansAWorldOfOne) {
    const std::vector<Variables> cases = {
        {},
        {{"RANK", ""}, {"WORLD_SIZE", ""}},
        {{"MASTER_ADDR", "localhost"}, {"MASTER_PORT", "29500"}, {"LIBDDP_JOB", "name"}},
        {{"RANK", "0"}, {"WORLD_SIZE", "1"}},
        {{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_JOB_ID", "7"}}, // sbatch
        srun(0, 8, "4294967290"),                                              // salloc's shell
    };
    for (const Variables &variables : cases) run_with(variables, [] { expect_join(0, 1); });
}

TEST(Launcher, AMissingVariableIsNamed) {
    const std::vector<std::pair<Variables, std::vector<std::string>>> cases = {
        {by_hand(0, 2, "1"), {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}},
        {open_mpi(0, 2, "1"), {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"}},
        {hydra(0, 2, "1"), {"PMI_RANK", "PMI_SIZE"}},
        {srun(0, 2, "1"), {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"}},
        {{{"LOCAL_RANK", "1"}}, {"RANK"}},
        {with(srun(0, 1, "1"), {{"WORLD_SIZE", "2"}}), {"RANK"}},
    };
    for (const auto &[variables, needed] : cases) {
        for (const std::string &name : needed) {
            expect_refused(with(variables, {{name, ""}}), DDP_ERROR_SETTING, name + " is not");
        }
    }
}

TEST(Launcher, AMalformedVariableIsNamed) {
    const std::vector<std::pair<Variables, std::vector<std::string>>> cases = {
        {torchrun(0, 2, "1"), {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"}},
        {open_mpi(0, 2, "1"), {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"}},
        {hydra(0, 2, "1"), {"PMI_SIZE", "MPI_LOCALNRANKS"}},
        {srun(0, 2, "1"), {"SLURM_PROCID", "SLURM_STEP_NUM_NODES"}},
    };
    for (const auto &[variables, names] : cases) {
        for (const std::string &name : names) {
            for (const char *value : {"two", "-1", "1.0", " 1", "4294967297"}) {
                expect_refused(with(variables, {{name, value}}), DDP_ERROR_SETTING,
                               name + " is \"" + value + "\"");
            }
        }
    }
    expect_refused(by_hand(2, 2, "1"), DDP_ERROR_SETTING, "RANK is 2, which is out of range");
    expect_refused(by_hand(0, 0, "1"), DDP_ERROR_SETTING, "WORLD_SIZE is \"0\"");
}

TEST(Launcher, EachKindSpansHosts) {
    const std::string job = unique_number();
    const Variables master = {{"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", job}};
    const Variables nodes = {{"SLURM_STEP_NUM_NODES", "2"},
                             {"SLURM_STEP_NODELIST", "127.0.0.[1-2]"}};
    const std::vector<std::pair<decltype(&srun), Variables>> cases = {
        {torchrun, {{"LOCAL_WORLD_SIZE", "2"}}},
        {open_mpi, with(master, {{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}})},
        {hydra, with(master, {{"MPI_LOCALNRANKS", "2"}})},
        {srun, nodes},
        {by_hand, {{"MASTER_ADDR", "late.test"}}},
    };
    for (const auto &kind : cases) {
        const auto body = [&](int rank) {
            pretend_machine(rank / 2);
            set_variables(with(kind.first(rank, 4, job), kind.second));
            EXPECT_EQ(join_as(rank, 4).hosts, (std::vector<int>{0, 0, 2, 2}));
        };
        run_processes(4, body, without_launcher());
    }
}

TEST(Launcher, SeveralHostsWithoutAMasterAreRefusedAtOnce) {
    for (const int rank : {0, 3}) {
        const std::vector<std::pair<Variables, std::string>> cases = {
            {open_mpi(rank, 4, "1"), "OMPI_COMM_WORLD_LOCAL_SIZE"},
            {hydra(rank, 4, "1"), "MPI_LOCALNRANKS"},
            {srun(rank, 4, "1"), "SLURM_STEP_NUM_NODES"},
            {with(srun(rank, 4, "1"), {{"PMI_RANK", to_string(rank)}, {"PMI_SIZE", "4"}}),
             "SLURM_STEP_NUM_NODES"},
        };
        for (const auto &[variables, name] : cases) {
            const Variables spread = with(variables, {{name, "2"}});
            expect_refused(spread, DDP_ERROR_SETTING, name + " is 2");
            expect_refused(spread, DDP_ERROR_SETTING, "Set LIBDDP_ADDRESS", as_rank(rank, 4));
        }
    }
}

TEST(Launcher, RanksOfOneHostNeedNotReachTheMaster) {
    const std::string job = unique_number();
    // pretend.cpp refuses these addresses without sending anything.
    for (const std::string master : {"203.0.113.77", "2001:db8::77"}) {
        const Variables elsewhere = {{"MASTER_ADDR", master}};
        for (const auto launcher : {by_hand, torchrun}) {
            const auto body = [&](int rank) {
                set_variables(with(launcher(rank, 2, job), elsewhere));
                expect_join(rank, 2);
            };
            run_processes(2, body, without_launcher());
        }
        run_with(with(by_hand(1, 2, job), elsewhere), [&] {
            setenv("LIBDDP_TIMEOUT", "0.1", 1);
            expect_failure(try_join(), DDP_ERROR_TIMEOUT, {master, "Network is unreachable"});
        });
    }
}

TEST(Launcher, TwoStepsThatCopyTheirRanksOntoOnePortStayApart) {
    const std::string port = unique_number();
    expect_two_jobs_apart([&](int rank, int job) {
        return with(srun(rank, 2, to_string(job)), by_hand(rank, 2, port));
    });
}

TEST(Launcher, TheInnermostWins) {
    const std::string job = unique_number();
    // The outer launcher started one task on each of 5 hosts; this is the fourth.
    const Variables slurm = with(srun(3, 5, job), {{"SLURM_STEP_NUM_NODES", "5"}});
    const Variables mpi = with(open_mpi(3, 5, job), {{"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}});
    const std::vector<std::pair<Variables, decltype(&srun)>> cases = {
        {slurm, torchrun}, {mpi, torchrun}, {with(slurm, mpi), by_hand},
        {slurm, open_mpi}, {slurm, hydra},  {{{"WORLD_SIZE", "2"}}, srun}};
    for (const auto &nesting : cases) {
        const auto body = [&](int rank) {
            set_variables(with(nesting.first, nesting.second(rank, 2, job)));
            expect_join(rank, 2);
        };
        run_processes(2, body, without_launcher());
    }
}

TEST(Launcher, TwoJobsThatInheritedOneNameStayApart) {
    const std::string name = unique_number();
    for (const auto launcher : {by_hand, torchrun, open_mpi, srun}) {
        expect_two_jobs_apart([&](int rank, int job) {
            return with(launcher(rank, 2, to_string(job + 1)), {{"LIBDDP_JOB", name}});
        });
    }
}

TEST(Launcher, NamesAndRestartsKeepJobsOnOnePortApart) {
    const std::string name = unique_number();
    for (const char *variable : {"LIBDDP_JOB", "TORCHELASTIC_RESTART_COUNT"}) {
        expect_two_jobs_apart([&](int rank, int job) {
            return with(torchrun(rank, 2, name), {{variable, to_string(job)}});
        });
    }
}

TEST(Launcher, RanksOfAnotherSpawnerOnTheSamePortAreTurnedAway) {
    const std::string port = unique_number();
    const SharedInt root;
    const Latch refused(2);
    run_processes(2, [&](int job) {
        const auto body = [&](int rank) {
            set_variables(by_hand(rank, 2, port));
            if (job == 0) {
                if (rank == 0) root.set(getpid());
                if (rank == 1) refused.wait();
                return expect_join(rank, 2);
            }
            wait_for_listener(root.wait());
            expect_failure(try_join(), DDP_ERROR_SYSTEM,
                           {"MASTER_PORT=" + port, "taken by another job", "LIBDDP_JOB"});
            refused.count_down();
        };
        run_processes(2, body, without_launcher());
    });
}

TEST(Launcher, ARankMayStartTheOthers) {
    const std::string port = unique_number();
    run_with(by_hand(0, 2, port), [] {
        setenv("LIBDDP_TIMEOUT", "60", 1);
        const pid_t child = fork();
        if (child == 0) {
            setenv("RANK", "1", 1);
            _exit(try_join({}, 1).status);
        }
        expect_join(0, 2);
        waitpid(child, nullptr, 0);
    });
}

TEST(Launcher, OpensNoNetworkSocket) {
    const Latch inspected;
    run_processes(2, [&](int rank) {
        if (rank == 1) inspected.wait();
        const std::set<std::string> before = open_files_of(getpid());
        std::function<bool()> on_tick = [&] {
            std::stringstream tables;
            tables << std::ifstream("/proc/net/unix").rdbuf();
            for (const std::string &file : open_files_of(getpid())) {
                if (before.count(file) || !contains(file, "socket:[")) continue;
                EXPECT_PRED2(contains, tables.str(), " " + file.substr(8, file.size() - 9));
                inspected.count_down();
            }
            return false;
        };
        expect_join(rank, 2, rank == 0 ? with_ticks({}, on_tick) : ddp_comm_options{});
    });
}

TEST(Options, RankAndSizeNeedOnlyTheMastersAddress) {
    const std::string port = unique_number();
    for (const Variables &around : {Variables{}, srun(0, 1, "0"), by_hand(0, 1, port)}) {
        const auto body = [&](int rank) {
            set_variables(with(around, {{"MASTER_ADDR", "localhost"}, {"MASTER_PORT", port}}));
            expect_join(rank, 2, as_rank(rank, 2));
        };
        run_processes(2, body, without_launcher());
    }
    expect_refused({}, DDP_ERROR_SETTING, "MASTER_PORT is not set", as_rank(0, 2));
}

TEST(Options, BadOnesAreRefused) {
    const auto refused = [](const ddp_comm_options &options, const std::string &part) {
        expect_refused({}, DDP_ERROR_ARGUMENT, part, options);
    };
    refused(as_rank(0, 0), "a rank but no size");
    refused(as_rank(0, -2), "size is -2");
    refused(as_rank(2, 2), "rank is 2, which is out of range");
    refused(as_rank(-1, 2), "rank is -1, which is out of range");
    ddp_comm_options options{};
    options.rank = 1;
    refused(options, "a rank but no size");
    options = {};
    options.size = 2;
    refused(options, "DDP_COMM_SET_RANK");
    options = {};
    options.address = "127.0.0.1:1";
    refused(options, "no launcher says which rank");
    expect_refused({{"LIBDDP_ADDRESS", "127.0.0.1:1"}}, DDP_ERROR_SETTING, "LIBDDP_ADDRESS");
}

TEST(Options, TooManyRanksAreRefusedAtOnce) {
    expect_refused({}, DDP_ERROR_UNSUPPORTED, "the limit is 16384", as_rank(0, 16385));
    expect_refused(by_hand(7, INT32_MAX, "1"), DDP_ERROR_UNSUPPORTED, "the limit is 16384");
}

} // namespace
