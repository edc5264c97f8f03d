// The variance is taken around the mean in a second pass, so a large mean costs no accuracy.

extern "C" __global__ void __launch_bounds__(1024) normalize(const Params p) {
    const Row row(p);
    if (!row.exists()) return;

    const V width = V(p.rows.width);
    const V mean = p.centered ? row.fold(0, Add(), [](V x) { return x; }) / width : 0;
    const V squares = row.fold(0, Add(), [&](V x) { return (x - mean) * (x - mean); });
    const V factor = 1 / op_sqrt(squares / width + number<T>(p.epsilon));
    row.each([&](Pack<T> x, i64 at) {
        const Pack<T> weight = p.weight ? load_pack<T>(p.weight, at) : x;
        const Pack<T> bias = p.bias ? load_pack<T>(p.bias, at) : x;
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            const V scaled = (x[i] - mean) * factor * (p.weight ? weight[i] : 1);
            x.set(i, p.bias ? scaled + bias[i] : scaled);
        }
        row.write(at, x);
    });
}
