// Writes each row's keys and values to its place in its conversation's pages, an element a thread.

extern "C" __global__ void __launch_bounds__(256) cache_tokens(const Params p) {
    const i64 size = p.depth + p.width, entry = thread_position() / size, at = thread_position() % size;
    if (entry >= p.rows * p.groups) return;

    const Cache cache(p, entry / p.groups, entry % p.groups);
    if (at < p.depth) {
        cache.key(cache.position)[at * PAGE] = load<f32>(p.k, entry * p.depth + at);
    } else {
        cache.value(cache.position)[at - p.depth] = load<f32>(p.v, entry * p.width + at - p.depth);
    }
}
