// What a compiled kernel imports from the stand-in, and what it exports. It includes nothing, as
// it heads every kernel's source. Bodies are in the stand-in, so that a kernel compiles quickly.
#ifndef STANDIN_BUILTINS_H
#define STANDIN_BUILTINS_H

namespace builtins {

struct uint3 {
    unsigned x, y, z;
};

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

unsigned __float_as_uint(float x);
int __float_as_int(float x);
float __uint_as_float(unsigned x);
float __int_as_float(int x);
long long __double_as_longlong(double x);
double __longlong_as_double(long long x);

int __popc(unsigned x);
int __dp4a(int a, int b, int sum);
unsigned __umulhi(unsigned a, unsigned b);
unsigned long long __umul64hi(unsigned long long a, unsigned long long b);

float __fadd_rn(float a, float b);
float __fmul_rn(float a, float b);
float __fdiv_rn(float a, float b);
float rsqrtf(float x);
float rsqrt(float x);
double rsqrt(double x);
void sincospif(float x, float* sine, float* cosine);
void sincospi(double x, double* sine, double* cosine);

}  // namespace builtins

namespace standin {

// A module's one export, named `standin_kernel`.
struct Kernel {
    const char* name;
    void (*run)(const void* params);
    unsigned long params_size;
    unsigned max_threads;
};

enum class Exchange { sync, ballot, index, butterfly, down, up };

void block_barrier(int line);
unsigned long long warp_exchange(Exchange kind, unsigned mask, unsigned long long value,
                                 unsigned operand, unsigned width);

float cvt_f32_f16(unsigned short x);
unsigned short cvt_rn_f16_f32(float x);
unsigned short cvt_rn_bf16_f32(float x);
void load_matrices(unsigned* to, const void* row, bool transposed);
void multiply_matrices(float* sums, const unsigned* a, const unsigned* b, bool is_bf16);

}  // namespace standin

#endif
