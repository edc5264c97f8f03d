// A thread pools a pack of channels of one window by COMBINE, or else finds where their maxima are.

extern "C" __global__ void __launch_bounds__(256) pool(const Params p) {
    const i64 position = thread_position() * PACK;
    if (position >= p.count) return;

    i64 place = position;
    const i64 channel = p.window.channels.split(place);
    const Corner corner = corner_of(p, place);

    Value<T> totals[PACK];
    Pack<i64> best = {};
    bool is_first = true;
#pragma unroll
    for (int i = 0; i < PACK; ++i) totals[i] = number<T>(p.of_nothing);

    for (i64 tap = 0; tap < p.window.y.taps.size * p.window.x.taps.size; ++tap) {
        const i64 pixel = pixel_under(p, corner, tap);
        if (pixel < 0) continue;
        const Pack<T> x = load_pack<T>(p.x, start_of(p, corner, pixel) + channel);
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
#ifdef COMBINE
            totals[i] = is_first ? x[i] : COMBINE(totals[i], x[i]);
#else
            if (is_first || is_nan(x[i]) || x[i] > totals[i]) totals[i] = x[i], best.set(i, pixel);
#endif
        }
        is_first = false;
    }

#ifdef COMBINE
    Pack<T> y;
#pragma unroll
    for (int i = 0; i < PACK; ++i) y.set(i, totals[i]);
    store_pack(p.y, position, y);
#else
    store_pack(p.y, position, best);
#endif
}
