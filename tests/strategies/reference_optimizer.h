// SGD, Adam and AdamW as their papers and torch.optim's documentation define them, in float64 and
// with no code of the library.
#ifndef DDP_TESTS_STRATEGIES_REFERENCE_OPTIMIZER_H
#define DDP_TESTS_STRATEGIES_REFERENCE_OPTIMIZER_H

#include <cmath>
#include <vector>

#include "ddp_abi.h"

// Every field that the kind uses is given.
inline ddp_optimizer sgd(double rate, double momentum = 0, double decay = 0, bool nesterov = false,
                         double dampening = 0) {
    ddp_optimizer made{};
    made.struct_size = sizeof made;
    made.kind = DDP_SGD;
    made.learning_rate = rate;
    made.momentum = momentum;
    made.weight_decay = decay;
    made.nesterov = nesterov;
    made.dampening = dampening;
    return made;
}

inline ddp_optimizer adam(ddp_optimizer_kind kind, double rate, double decay = 0) {
    ddp_optimizer made = sgd(rate, 0, decay);
    made.kind = kind;
    made.beta1 = 0.9;
    made.beta2 = 0.999;
    made.epsilon = 1e-8;
    return made;
}

struct ReferenceTensor {
    std::vector<double> values, first = {}, second = {};
    int64_t updates = 0;

    void update(const ddp_optimizer &how, const std::vector<double> &gradient) {
        const bool is_new = first.empty();
        updates++;
        if (how.kind != DDP_SGD || how.momentum) first.resize(values.size());
        if (how.kind != DDP_SGD) second.resize(values.size());
        const double first_bias = 1 - std::pow(how.beta1, updates);
        const double second_bias = 1 - std::pow(how.beta2, updates);
        for (size_t i = 0; i < values.size(); i++) {
            double g = gradient[i];
            if (how.kind == DDP_ADAMW) {
                values[i] -= how.learning_rate * how.weight_decay * values[i];
            } else {
                g += how.weight_decay * values[i];
            }
            if (how.kind != DDP_SGD) {
                first[i] = how.beta1 * first[i] + (1 - how.beta1) * g;
                second[i] = how.beta2 * second[i] + (1 - how.beta2) * g * g;
                g = first[i] / first_bias / (std::sqrt(second[i] / second_bias) + how.epsilon);
            } else if (how.momentum) {
                first[i] = is_new ? g : how.momentum * first[i] + (1 - how.dampening) * g;
                g = how.nesterov ? g + how.momentum * first[i] : first[i];
            }
            values[i] -= how.learning_rate * g;
        }
    }
};

#endif
