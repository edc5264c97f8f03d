// Prints one core's float32 GFLOP/s on multiply-adds that never leave its
// registers.

#include <algorithm>
#include <chrono>
#include <cstdio>

#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kSums = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif
constexpr int kSteps = 1 << 22, kTries = 40;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

// Volatile, so that the compiler can neither foresee the sums nor drop them.
volatile float half = 0.5f, sink;

int main() {
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const Vector factor = Vector{} + float{half}, term = Vector{} + float{half};
    Vector sums[kSums];
    for (Vector &sum : sums)
      sum = Vector{} + float{half};

    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i)
        sums[i] = sums[i] * factor + term;
    }
    Vector total{};
    for (const Vector &sum : sums)
      total += sum;
    for (int lane = 0; lane < kLanes; ++lane)
      sink = total[lane];
    const std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    best = std::max(best, 2e-9 * kLanes * kSums * kSteps / time.count());
  }
  std::printf("%f\n", best);
}
