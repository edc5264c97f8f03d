// Rounds each row to 256 even steps that span it and zero, with the parameters that XNNPACK chooses.
//
// With TO_BYTES, a row is left as bytes: of each eight the even ones and then the odd ones, as nibbles
// lie. Its step and its zero point follow, in 16 more bytes.

extern "C" __global__ void __launch_bounds__(1024) quantize_rows(const Params p) {
    const Row row(p);
    if (!row.exists()) return;

    const f32 high = row.fold(0, Most(), [](f32 x) { return is_nan(x) ? infinity() : x; });
    const f32 low = -row.fold(0, Most(), [](f32 x) { return -x; });
    const bool is_finite = high < infinity() && low > -infinity();

    const f32 ratio = 255 / (high - low), multiplier = ratio < infinity() ? ratio : 1;
    const f32 zero = clamp<f32>(rintf(-128 - low * multiplier), -128, 127), step = 1 / multiplier;
    const auto round = [&](f32 x) { return clamp<f32>(rintf(x * multiplier) + zero, -128, 127); };
    if constexpr (!TO_BYTES) {
        return row.map([&](f32 x) { return is_finite ? (round(x) - zero) * step : not_a_number(); });
    }

    const i64 width = p.rows.width;
    char* packed = p.rows.y + row.index * (width + 16);
    for (i64 i = threadIdx.x; i < width; i += blockDim.x) {
        const f32 q = is_finite ? round(load<f32>(p.rows.x, row.index * width + i)) : 0;
        store<i8>(packed, i / 8 * 8 + i % 2 * 4 + i % 8 / 2, i8(q));
    }
    if (threadIdx.x == 0) {
        store<f32>(packed + width, 0, is_finite ? step : not_a_number());
        store<i32>(packed + width, 1, is_finite ? i32(zero) : 0);
    }
}
