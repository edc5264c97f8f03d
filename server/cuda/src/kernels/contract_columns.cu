// For a product of few rows, which the weights' traffic bounds: a warp reads one column of them, once
// for FEW rows. A row's sums are in the same order however many rows there are.

extern "C" __global__ void __launch_bounds__(256) contract_columns(const Params p) {
    const i64 warp = i64(blockIdx.x) * blockDim.y + threadIdx.y, bands = (p.rows + FEW - 1) / FEW;
    const i64 first = warp % bands * FEW, n = warp / bands % p.columns;
    if (warp >= p.batch_count * p.columns * bands) return;
    const Operands operands(p, warp / bands / p.columns);

    Sum sums[FEW] = {};
#pragma unroll 4
    for (i64 k = threadIdx.x; k < p.depth; k += 32) {
        const Sum weight = operands.right(k, n);
#pragma unroll
        for (int m = 0; m < FEW; ++m) {
            if (first + m >= p.rows) break;
            sums[m] = multiply_add(operands.left(operands.row(first + m), k), weight, sums[m]);
        }
    }

#pragma unroll
    for (int m = 0; m < FEW; ++m) {
        if (first + m >= p.rows) break;
        const Sum sum = across_lanes<32>(sums[m], Add());
        if (threadIdx.x == 0) operands.finish(first + m, n, sum);
    }
}
