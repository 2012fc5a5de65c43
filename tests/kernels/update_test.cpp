// The optimizers in every kernel set, against their definitions in float64.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfenv>
#include <cstring>

#include "kernels/harness.h"
#include "strategies/reference_optimizer.h"

extern "C" {
#include "kernels/optimizer.h"
}

namespace {

// With a guard element at each end, which also takes it off a vector's alignment.
class Guarded {
  public:
    Guarded(const Format &format, const std::vector<double> &values)
        : format_(format), bytes_((values.size() + 2) * format.bytes(), 0x3c) {
        for (size_t i = 0; i < values.size(); i++) {
            const uint64_t bits = format.encode(values[i]);
            std::memcpy(&bytes_[(i + 1) * format.bytes()], &bits, format.bytes());
        }
    }
    void *data() { return &bytes_[format_.bytes()]; }
    std::vector<double> values() const {
        std::vector<double> all;
        for (size_t at = format_.bytes(); at + format_.bytes() < bytes_.size();
             at += format_.bytes()) {
            uint64_t bits = 0;
            std::memcpy(&bits, &bytes_[at], format_.bytes());
            all.push_back(format_.decode(bits));
        }
        EXPECT_EQ(bytes_[format_.bytes() - 1], 0x3c);
        EXPECT_EQ(bytes_[bytes_.size() - format_.bytes()], 0x3c);
        return all;
    }

  private:
    Format format_;
    std::vector<unsigned char> bytes_;
};

// Three updates. Returns the masters, after checking them and the parameters.
std::vector<double> train(const kernel_set *kernels, const Format &format, const ddp_optimizer &how,
                          size_t count, gradient_treatment treatment) {
    Random random(count);
    const auto draw = [&] {
        std::vector<double> values(count);
        for (double &value : values) value = std::uniform_real_distribution(-2.0, 2.0)(random);
        return Guarded(format, values);
    };
    const Format wide = format.bits == 64 ? float64 : float32;
    const std::vector<double> zeros(count);
    Guarded parameter = draw(), master(wide, zeros), first(wide, zeros), second(wide, zeros);
    ReferenceTensor expected{parameter.values()};
    for (int64_t number = 1; number <= 3; number++) {
        Guarded gradient = draw();
        const optimizer_task task{&how,
                                  number,
                                  number == 1,
                                  format.dtype,
                                  count,
                                  gradient.data(),
                                  treatment,
                                  parameter.data(),
                                  format.bits == 16 ? static_cast<float *>(master.data()) : nullptr,
                                  first.data(),
                                  second.data()};
        // Every other kernel set runs under a rounding mode that it must not use.
        std::fesetround(kernels == runnable_sets()[0] ? FE_TONEAREST : FE_UPWARD);
        kernels_update(kernels, &task);
        std::fesetround(FE_TONEAREST);
        std::vector<double> treated = gradient.values();
        for (double &g : treated)
            g = std::clamp(g * treatment.factor, -treatment.limit, treatment.limit);
        expected.update(how, treated);
    }
    const std::vector<double> stored = parameter.values();
    std::vector<double> masters = format.bits == 16 ? master.values() : stored;
    double worst = 0;
    for (size_t i = 0; i < count; i++)
        worst = std::max(worst, std::abs(masters[i] - expected.values[i]));
    EXPECT_LE(worst, format.bits == 64 ? 1e-12 : 2e-6);
    EXPECT_EQ(stored, Guarded(format, masters).values());
    return masters;
}

TEST(Update, EveryOptimizerFollowsItsDefinitionAlikeInEverySet) {
    const ddp_optimizer optimizers[] = {sgd(0.1), sgd(0.1, 0.9, 0.2, true),
                                        sgd(0.1, 0.9, 0, false, 0.4), adam(DDP_ADAM, 0.01, 0.2),
                                        adam(DDP_ADAMW, 0.01, 0.2)};
    for (const Format &format : {float32, float64, float16, bfloat16}) {
        for (const ddp_optimizer &how : optimizers) {
            for (size_t count : {0, 1, 37, 1061}) {
                SCOPED_TRACE(testing::Message()
                             << format.name << " " << &how - optimizers << " " << count);
                for (gradient_treatment treatment :
                     {gradient_treatment{0.5, INFINITY}, gradient_treatment{0.5, 0.25}}) {
                    const auto scalar = train(runnable_sets()[0], format, how, count, treatment);
                    for (size_t set = 1; set < runnable_sets().size(); set++)
                        EXPECT_EQ(train(runnable_sets()[set], format, how, count, treatment),
                                  scalar);
                }
            }
        }
    }
}

TEST(Update, AnInfiniteParameterWithoutDecayStaysAsItIs) {
    for (const kernel_set *kernels : runnable_sets()) {
        for (const ddp_optimizer &how : {sgd(0.1, 0.9), adam(DDP_ADAM, 0.1)}) {
            std::vector<float> mask(40, -INFINITY), gradient(40), first(40), second(40);
            const optimizer_task task{
                &how,          1,           true,    DDP_FLOAT32,  40,           gradient.data(),
                {1, INFINITY}, mask.data(), nullptr, first.data(), second.data()};
            kernels_update(kernels, &task);
            EXPECT_EQ(mask, std::vector<float>(40, -INFINITY));
        }
    }
}

} // namespace
