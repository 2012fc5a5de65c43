#include "core/trial.h"

#include "core/oracle.h"

namespace {

constexpr size_t guard_bytes = 64;
constexpr unsigned char guard_value = 0xA5;

struct Traits {
    const char *name;
    bool root_sends;      // only the root has an input
    bool root_receives;   // only the root has an output
    bool input_per_rank;  // a block of `in` for each rank
    bool output_per_rank; // a block of `out` from each rank
    bool is_variable;
};

constexpr Traits traits[KIND_COUNT] = {
    {"allreduce", false, false, false, false, false},
    {"reduce", false, true, false, false, false},
    {"reduce_scatter", false, false, true, false, false},
    {"reduce_scatterv", false, false, true, false, true},
    {"broadcast", true, false, false, false, false},
    {"allgather", false, false, false, true, false},
    {"allgatherv", false, false, false, true, true},
    {"gather", false, true, false, true, false},
    {"gatherv", false, true, false, true, true},
    {"scatter", true, false, true, false, false},
    {"scatterv", true, false, true, false, true},
    {"alltoall", false, false, true, true, false},
    {"alltoallv", false, false, true, true, true},
    {"barrier", false, false, false, false, false},
};

} // namespace

const char *kind_name(Kind kind) { return traits[kind].name; }

Plan random_plan(Kind kind, size_t bytes, int ranks, uint64_t seed) {
    const auto draw = [&](int which, uint64_t choices) {
        return oracle::random_bits(seed, kind, which) % choices;
    };
    const auto dtype = static_cast<ddp_dtype>(1 + draw(0, DDP_INT64));
    const ddp_op last_op = oracle::is_float(dtype) ? DDP_MAX : DDP_LOGICAL_XOR;
    const size_t most = (bytes + ddp_dtype_size(dtype) - 1) / ddp_dtype_size(dtype);
    return {kind,
            most - draw(1, (most + 1) / 2 + (most == 0)),
            dtype,
            static_cast<ddp_op>(1 + draw(2, last_op)),
            static_cast<int>(draw(3, ranks)),
            seed};
}

Plan any_plan(size_t largest, int ranks, uint64_t seed) {
    const auto kind = static_cast<Kind>(oracle::random_bits(seed, KIND_COUNT, 0) % KIND_COUNT);
    const auto halvings = static_cast<uint64_t>(std::log2(largest)) + 2;
    const size_t bytes = largest >> oracle::random_bits(seed, KIND_COUNT, 1) % halvings;
    return random_plan(kind, bytes, ranks, seed);
}

Trial::Trial(ddp_comm *comm, const Plan &plan, uint64_t variation)
    : comm_(comm), plan_(plan), rank_(ddp_comm_rank(comm)), size_(ddp_comm_size(comm)),
      element_(ddp_dtype_size(plan.dtype)),
      choice_seed_(oracle::random_bits(plan.seed, plan.kind, plan.count + (variation << 32))) {
    if (plan.kind == BARRIER) return;
    const Traits &kind = traits[plan.kind];
    const bool is_root = rank_ == plan.root;
    if (is_root || !kind.root_sends) {
        lay_out(in_, kind.input_per_rank ? BLOCK_PER_RANK : ONE_BLOCK, true);
    }
    if (is_root || !kind.root_receives) {
        lay_out(out_, kind.output_per_rank ? BLOCK_PER_RANK : ONE_BLOCK, false);
    }
    place_buffers();
    for (size_t to = 0; to < in_.counts.size(); to++) {
        stream_for(static_cast<int>(to))
            .fill(in_.data + in_.offsets[to] * element_, in_.counts[to], rank_);
    }
    for (Side *side : {&in_, &out_}) {
        if (side->memory)
            std::copy_n(side->memory->data(), side->expected.size(), &side->expected[0]);
    }
}

uint64_t Trial::choose(uint64_t choices) {
    return oracle::random_bits(choice_seed_, rank_, choices_made_++) % choices;
}

size_t Trial::count_between(int from, int to) const {
    const Traits &kind = traits[plan_.kind];
    if (!kind.is_variable) return plan_.count;
    const uint64_t bits = oracle::random_bits(plan_.seed, kind.output_per_rank ? from : 0,
                                              kind.input_per_rank ? 100 + to : 100);
    const size_t any = (bits >> 8) % (plan_.count + 1);
    const size_t skewed[] = {0, std::min<size_t>(plan_.count, 1), any / 100, any, any, plan_.count};
    return skewed[bits % std::size(skewed)];
}

Stream Trial::stream_for(int to) const {
    return {plan_.dtype, reduces(plan_.kind) ? plan_.op : DDP_SUM,
            plan_.seed * 16 + (traits[plan_.kind].input_per_rank ? to : 0)};
}

void Trial::lay_out(Side &side, Shape shape, bool is_input) {
    side.shape = shape;
    const int blocks = shape == ONE_BLOCK ? 1 : size_;
    side.passes_offsets = shape == BLOCK_PER_RANK && traits[plan_.kind].is_variable && choose(3);
    std::vector<int> order;
    for (int block = 0; block < blocks; block++) {
        side.counts.push_back(is_input ? count_between(rank_, block) : count_between(block, rank_));
        order.push_back(block);
        if (side.passes_offsets) std::swap(order[block], order[choose(block + 1)]);
    }
    side.offsets.resize(blocks);
    for (const int block : order) {
        side.offsets[block] = side.span + (side.passes_offsets ? choose(4) : 0);
        side.span = side.offsets[block] + side.counts[block];
    }
}

void Trial::allocate(Side &side) {
    if (side.span == 0 && choose(2)) return;
    const size_t shifts[] = {0, 0, element_, 1 + choose(15)};
    const size_t start = guard_bytes + shifts[choose(4)];
    side.expected.resize(start + side.span * element_ + guard_bytes);
    side.memory = std::make_unique<Buffer>(comm_, side.expected.size(), choose(2));
    std::memset(side.memory->data(), guard_value, side.expected.size());
    side.data = side.memory->data() + start;
}

void Trial::place_buffers() {
    const bool may_be_in_place = in_.shape != BLOCK_PER_RANK || out_.shape != BLOCK_PER_RANK;
    if (!may_be_in_place || choose(3) != 0) {
        allocate(in_);
        allocate(out_);
        return;
    }
    Side &outer = in_.shape > out_.shape ? in_ : out_;
    Side &inner = in_.shape > out_.shape ? out_ : in_;
    allocate(outer);
    if (!outer.data) return;
    inner.data = outer.data + (outer.shape == ONE_BLOCK ? 0 : outer.offsets[rank_] * element_);
}

ddp_status Trial::submit(const ddp_call_options *options, ddp_work **work) {
    return submit([](void *data) { return data; }, options, work);
}

std::vector<Trial::Memory> Trial::memory() {
    std::vector<Memory> all;
    for (Side *side : {&in_, &out_}) {
        if (!side->memory) continue;
        unsigned char *start = side->memory->data();
        all.push_back({start, side->expected.size(), element_ - (side->data - start) % element_});
    }
    return all;
}

ddp_status Trial::submit(const std::function<void *(void *)> &moved,
                         const ddp_call_options *options, ddp_work **work) {
    const auto [kind, count, dtype, op, root, seed] = plan_;
    const void *in = moved(in_.data);
    void *out = moved(out_.data);
    const size_t *in_counts = in_.counts_argument();
    const size_t *in_offsets = in_.offsets_argument();
    const size_t *out_counts = out_.counts_argument();
    const size_t *out_offsets = out_.offsets_argument();
    switch (kind) {
    case ALLREDUCE:
        return ddp_allreduce(comm_, in, out, count, dtype, op, options, work);
    case REDUCE:
        return ddp_reduce(comm_, in, out, count, dtype, op, root, options, work);
    case REDUCE_SCATTER:
        return ddp_reduce_scatter(comm_, in, out, count, dtype, op, options, work);
    case REDUCE_SCATTERV:
        return ddp_reduce_scatterv(comm_, in, in_counts, in_offsets, out, dtype, op, options, work);
    case BROADCAST:
        return ddp_broadcast(comm_, in, out, count, dtype, root, options, work);
    case ALLGATHER:
        return ddp_allgather(comm_, in, out, count, dtype, options, work);
    case ALLGATHERV:
        return ddp_allgatherv(comm_, in, out, out_counts, out_offsets, dtype, options, work);
    case GATHER:
        return ddp_gather(comm_, in, out, count, dtype, root, options, work);
    case GATHERV:
        return ddp_gatherv(comm_, in, in_.span, out, out_counts, out_offsets, dtype, root, options,
                           work);
    case SCATTER:
        return ddp_scatter(comm_, in, out, count, dtype, root, options, work);
    case SCATTERV:
        return ddp_scatterv(comm_, in, in_counts, in_offsets, out, out_.span, dtype, root, options,
                            work);
    case ALLTOALL:
        return ddp_alltoall(comm_, in, out, count, dtype, options, work);
    case ALLTOALLV:
        return ddp_alltoallv(comm_, in, in_counts, in_offsets, out, out_counts, out_offsets, dtype,
                             options, work);
    default:
        return ddp_barrier(comm_, options, work);
    }
}

void Trial::check_block(size_t block) {
    const size_t count = out_.counts[block];
    if (count == 0) return;
    const unsigned char *data = out_.data + out_.offsets[block] * element_;
    std::vector<int> hosts(size_);
    for (int rank = 0; rank < size_; rank++) hosts[rank] = ddp_comm_host(comm_, rank);
    const int from = out_.shape == ONE_BLOCK ? plan_.root : static_cast<int>(block);
    const size_t wrong = reduces(plan_.kind) ? stream_for(rank_).check_reduction(data, count, hosts)
                                             : stream_for(rank_).check_copy(data, count, from);
    if (wrong < count) {
        std::ostringstream what;
        what << "element " << wrong << " of " << count << " in block " << block
             << " is wrong, with the bits " << std::hex
             << oracle::bits_at(data, wrong, plan_.dtype);
        fail(what.str());
    }
    Side &holder = out_.memory ? out_ : in_;
    std::copy_n(data, count * element_, &holder.expected[data - holder.memory->data()]);
}

void Trial::check_untouched(Side &side, const char *name) {
    if (!side.memory) return;
    const unsigned char *memory = side.memory->data();
    if (std::equal(side.expected.begin(), side.expected.end(), memory)) return;
    const unsigned char *changed =
        std::mismatch(side.expected.begin(), side.expected.end(), memory).second;
    fail("byte " + std::to_string(changed - side.data) + " of " + name + " has changed");
}

void Trial::check() {
    for (size_t block = 0; block < out_.counts.size(); block++) check_block(block);
    check_untouched(in_, "in");
    check_untouched(out_, "out");
}

void Trial::run() {
    ddp_work *work = nullptr;
    ddp_status status = submit(nullptr, choose(2) ? &work : nullptr);
    if (work) status = wait_and_release(work);
    if (status != DDP_OK) fail(std::string(ddp_status_name(status)) + ": " + ddp_last_error());
    check();
}

uint64_t Trial::digest_of_output() const {
    uint64_t digest = 0;
    for (size_t block = 0; block < out_.counts.size(); block++) {
        const auto *data = reinterpret_cast<char *>(out_.data + out_.offsets[block] * element_);
        digest = digest * 31 + std::hash<std::string_view>()({data, out_.counts[block] * element_});
    }
    return digest;
}

void Trial::fail(const std::string &what) const {
    std::ostringstream message;
    message << kind_name(plan_.kind) << " of " << plan_.count << " " << ddp_dtype_name(plan_.dtype)
            << ", op " << plan_.op << ", root " << plan_.root << ", seed " << plan_.seed
            << (in_.memory && out_.memory ? ", two buffers: " : ", one buffer: ") << what;
    throw std::runtime_error(message.str());
}

void run_every_kind(ddp_comm *comm, size_t bytes, uint64_t seed) {
    for (int kind = 0; kind < KIND_COUNT; kind++) {
        Trial(comm, random_plan(static_cast<Kind>(kind), bytes, ddp_comm_size(comm), seed)).run();
    }
}
