// A warp's matrix instructions, with the layouts that the PTX manual gives their fragments.
#include <cstdint>

#include "kernel/builtins.h"
#include "kernel/trap.h"

namespace standin {
namespace {

using namespace builtins;

struct Operands {
    const std::uint16_t* row;
    unsigned a[4], b[2];
};

Operands given[1024];

unsigned thread_number() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

// Calls `read(all lanes' operands, this lane)` while the whole warp stands at the instruction.
template <class Read>
void with_warp(const Operands& own, Read read) {
    const unsigned thread = thread_number();
    given[thread] = own;
    if (warp_exchange(Exchange::ballot, ~0u, 1, 0, 32) != ~0u) {
        trap(CUDA_ERROR_LAUNCH_FAILED, "a matrix instruction lacks some of its warp");
    }
    read(&given[thread / 32 * 32], thread % 32);
    warp_exchange(Exchange::sync, ~0u, 0, 0, 32);
}

}  // namespace

void load_matrices(unsigned* to, const void* row, bool transposed) {
    if (reinterpret_cast<std::uintptr_t>(row) % 16) {
        trap(CUDA_ERROR_MISALIGNED_ADDRESS, "a matrix's row is not aligned to 16 bytes");
    }
    const Operands own{static_cast<const std::uint16_t*>(row), {}, {}};
    with_warp(own, [&](const Operands* lanes, unsigned lane) {
        for (unsigned matrix = 0; matrix < 4; ++matrix) {
            const Operands* rows = lanes + 8 * matrix;
            const auto element = [&](unsigned column) -> unsigned {
                return transposed ? rows[column].row[lane / 4] : rows[lane / 4].row[column];
            };
            to[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
        }
    });
}

void multiply_matrices(float* sums, const unsigned* a, const unsigned* b, bool is_bf16) {
    const auto half = [&](unsigned word, unsigned k) {
        const std::uint16_t bits = word >> k % 2 * 16;
        return is_bf16 ? __uint_as_float(unsigned{bits} << 16) : cvt_f32_f16(bits);
    };
    const Operands own{nullptr, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}};
    with_warp(own, [&](const Operands* lanes, unsigned lane) {
        for (unsigned i = 0; i < 4; ++i) {
            const unsigned row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
            for (unsigned k = 0; k < 16; ++k) {
                const unsigned left = lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2];
                const unsigned right = lanes[column * 4 + k % 8 / 2].b[k / 8];
                sums[i] += half(left, k) * half(right, k);
            }
        }
    });
}

}  // namespace standin
