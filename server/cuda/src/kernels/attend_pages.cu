// Attention over a conversation's pages: a block takes one head of one row, and 128 columns. Its
// threads score a key each, and then sum a column of the values each.

extern "C" __global__ void __launch_bounds__(128) attend_pages(const Params p) {
    __shared__ f32 weights[128];
    const i64 head = blockIdx.x, column = i64(blockIdx.y) * 128 + threadIdx.x;
    const Cache cache(p, head / p.heads, head % p.heads / (p.heads / p.groups));

    f32 peak = -infinity(), total = 0, sum = 0;
    for (i64 first = 0; first <= cache.position; first += 128) {
        const i64 count = lesser<i64>(128, cache.position + 1 - first);
        f32 score = -infinity();
        if (threadIdx.x < count) {
            const f32* key = cache.key(first + threadIdx.x);
            f32 product = 0;
            for (i64 i = 0; i < p.depth; ++i) {
                product = multiply_add(load<f32>(p.q, head * p.depth + i), key[i * PAGE], product);
            }
            score = product * number<f32>(p.scale);
        }

        const f32 old = peak;
        peak = Most()(peak, across(score, Most()));
        const f32 base = peak == -infinity() ? 0 : peak, factor = op_exp(old - base);
        weights[threadIdx.x] = op_exp(score - base);
        total = total * factor + weights[threadIdx.x];
        __syncthreads();

        sum *= factor;
        for (i64 page = 0; page < count && column < p.width; page += PAGE) {
            const f32* values = cache.value(first + page) + column;
            for (i64 i = 0; i < lesser<i64>(PAGE, count - page); ++i) {
                sum = multiply_add(weights[page + i], values[i * p.width], sum);
            }
        }
        __syncthreads();
    }
    total = across(total, Add());
    if (column < p.width) store<f32>(p.y, head * p.width + column, sum / total);
}
