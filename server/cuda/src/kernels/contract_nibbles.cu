// Dynamically quantized rows times 4-bit weights, on bytes. A warp reads one column once for FEW rows,
// and each lane takes 32 weights at a time, whose sum is exact. A row's floats are added in the same
// order however many rows there are. `quantize_rows` has packed the rows.

extern "C" __global__ void __launch_bounds__(256) contract_nibbles(const Params p) {
    const i64 warp = i64(blockIdx.x) * blockDim.y + threadIdx.y, bands = (p.rows + FEW - 1) / FEW;
    const i64 first = warp % bands * FEW, n = warp / bands;
    if (n >= p.columns) return;

    f32 sums[FEW] = {};
    for (i64 k = 32 * threadIdx.x; k < p.depth; k += 32 * 32) {
        const uint4 stored = *reinterpret_cast<const uint4*>(p.w + n * p.w_column + k / 2);
        const u32 words[] = {stored.x, stored.y, stored.z, stored.w};

        // Each nibble as the top of a signed byte, and so 16 times its weight.
        int weights[8], total = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            weights[i] = int((words[i / 2] << (i % 2 ? 0 : 4) & 0xf0f0f0f0u) ^ 0x80808080u);
            total = __dp4a(weights[i], 0x01010101, total);
        }
        i64 group = k;
        p.scale_span.split(group);
        const f32 scale = IS_GROUPED ? load<f32>(p.scales, n * p.scale_count + group) : 1;

#pragma unroll
        for (int m = 0; m < FEW; ++m) {
            if (first + m >= p.rows) break;
            const char* row = p.x + (first + m) * p.x_row;
            const int4 a = *reinterpret_cast<const int4*>(row + k);
            const int4 b = *reinterpret_cast<const int4*>(row + k + 16);
            const int bytes[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
            int exact = -load<i32>(row + p.depth, 1) * total;
#pragma unroll
            for (int i = 0; i < 8; ++i) exact = __dp4a(weights[i], bytes[i], exact);
            sums[m] = multiply_add(f32(exact / 16), scale, sums[m]);
        }
    }

    const Operands operands(p, 0);
#pragma unroll
    for (int m = 0; m < FEW; ++m) {
        if (first + m >= p.rows) break;
        const f32 step = load<f32>(p.x + (first + m) * p.x_row + p.depth, 0);
        const f32 sum = across_lanes<32>(sums[m], Add()) * step;
        if (threadIdx.x == 0) operands.finish(first + m, n, sum);
    }
}
