// Attention in half precision on tensor cores. Each of a block's four warps takes 16 queries through
// the keys, a tile at a time. A lane has two of those queries, and of every eight keys two.
//
// DEPTH and WIDTH are the sizes of a head, rounded up to multiples of 16.

constexpr int TILE = 64, THREADS = 128;

// A tile of queries, keys or values on its way to shared memory, with zeros past their ends.
template <int COLUMNS> struct Tile {
    static constexpr int ACROSS = COLUMNS / PACK, EACH = TILE * ACROSS / THREADS;
    // The gap puts the eight rows of a piece in different banks.
    typedef T Shared[TILE][COLUMNS + PACK];

    Pack<T> packs[EACH];

    INLINE void fetch(const char* from, i64 pitch, i64 top, i64 rows, i64 columns) {
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            const int cell = i * THREADS + threadIdx.x, column = cell % ACROSS * PACK;
            const i64 row = top + cell / ACROSS;
            packs[i] = {};
            if (row < rows && column < columns) packs[i] = load_pack<T>(from, row * pitch + column);
        }
    }

    INLINE void put(Shared& into) const {
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            const int cell = i * THREADS + threadIdx.x;
            store_pack(reinterpret_cast<char*>(into[cell / ACROSS]), cell % ACROSS * PACK, packs[i]);
        }
    }
};

// Turns one query's products with a tile of keys into scores, and gives the lane's highest.
// `lower` is 2 for the lane's second query.
INLINE f32 score(const Head& head, i64 query, i64 first_key, f32 (&scores)[TILE / 8][4], int lower) {
    const Params& p = head.p;
    const int seen = query < p.queries ? lesser<i64>(head.reach(query) - first_key, TILE) : 0;
    const auto key = [](int i) { return i / 2 * 8 + i % 2; };

    // In a loop of their own, these loads are in flight together.
    T biases[TILE / 4] = {};
    if constexpr (IS_MASKED) {
        const T* mask = reinterpret_cast<const T*>(head.mask()) + query * p.mask.row + first_key;
#pragma unroll
        for (int i = 0; i < TILE / 4; ++i) {
            if (key(i) < seen) biases[i] = mask[key(i)];
        }
    }

    f32 most = -infinity();
#pragma unroll
    for (int i = 0; i < TILE / 4; ++i) {
        f32& x = scores[i / 2][lower + i % 2];
        const f32 combined = head.combine(x, IS_MASKED ? decode(biases[i]) : 0);
        x = key(i) < seen ? combined : -infinity();
        most = fmaxf(most, x);
    }
    return most;
}

extern "C" __global__ void __launch_bounds__(128) attend_warps(const Params p) {
    __shared__ __align__(16) Tile<DEPTH>::Shared keys;
    __shared__ __align__(16) Tile<WIDTH>::Shared values;

    const u32 tiles = (p.queries + TILE - 1) / TILE;
    const i64 top = i64(blockIdx.x % tiles) * TILE;
    const Head head(p, blockIdx.x / tiles, WIDTH);
    const i64 reach = head.reach(lesser<i64>(top + TILE, p.queries) - 1);
    const int lane = threadIdx.x % 32, warp_top = threadIdx.x / 32 * 16, pair = lane % 4 * 2;
    const i64 query = top + warp_top + lane / 4;

    Tile<DEPTH> q, k;
    Tile<WIDTH> v;
    const auto fetch = [&](i64 first) {
        k.fetch(head.keys(), p.k.row, first, reach, p.depth);
        v.fetch(head.values(), p.v.row, first, reach, p.width);
    };
    q.fetch(head.queries(), p.q.row, top, p.queries, p.depth);
    fetch(0);

    // The queries reach their registers by way of the keys' place.
    u32 queries[DEPTH / 16][4];
    q.put(keys);
    __syncthreads();
#pragma unroll
    for (int d = 0; d < DEPTH / 16; ++d) {
        load_pieces(queries[d], &keys[warp_top + lane % 16][d * 16 + lane / 16 * 8]);
    }

    Peak peaks[2];
    f32 totals[2] = {}, sums[WIDTH / 8][4] = {};
    for (i64 first = 0; first < reach; first += TILE) {
        __syncthreads();
        k.put(keys);
        v.put(values);
        __syncthreads();
        fetch(first + TILE);
        if (top + warp_top >= p.queries) continue;

        f32 scores[TILE / 8][4] = {};
#pragma unroll
        for (int d = 0; d < DEPTH / 16; ++d) {
#pragma unroll
            for (int j = 0; j < TILE / 8; j += 2) {
                u32 b[4];
                load_pieces(b, &keys[(j + lane / 16) * 8 + lane % 8][d * 16 + lane / 8 % 2 * 8]);
                multiply_pieces(scores[j], queries[d], b[0], b[1]);
                multiply_pieces(scores[j + 1], queries[d], b[2], b[3]);
            }
        }

#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const f32 most = score(head, query + 8 * i, first + pair, scores, 2 * i);
            const f32 factor = peaks[i].rise(across_lanes<4>(most, Most()));
            totals[i] *= factor;
#pragma unroll
            for (int j = 0; j < TILE / 4; ++j) {
                f32& x = scores[j / 2][2 * i + j % 2];
                x = exp2f(peaks[i].below(x) * 1.442695041f);
                totals[i] += x;
            }
#pragma unroll
            for (int j = 0; j < WIDTH / 4; ++j) sums[j / 2][2 * i + j % 2] *= factor;
        }

#pragma unroll
        for (int j = 0; j < TILE / 8; j += 2) {
            const f32 *left = scores[j], *right = scores[j + 1];
            const u32 weights[4] = {pair_of(left[0], left[1]), pair_of(left[2], left[3]),
                                    pair_of(right[0], right[1]), pair_of(right[2], right[3])};
#pragma unroll
            for (int c = 0; c < WIDTH / 8; c += 2) {
                u32 b[4];
                load_pieces_transposed(b, &values[j * 8 + lane % 16][(c + lane / 16) * 8]);
                multiply_pieces(sums[c], weights, b[0], b[1]);
                multiply_pieces(sums[c + 1], weights, b[2], b[3]);
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const f32 total = across_lanes<4>(totals[i], Add());
        const f32 factor = head.is_silent(total) ? 1 : 1 / total;
#pragma unroll
        for (int c = 0; c < WIDTH / 8; ++c) {
            if (query + 8 * i >= p.queries || c * 8 >= p.width) break;
            const u32 both = pair_of(sums[c][2 * i] * factor, sums[c][2 * i + 1] * factor);
            store<u32>(p.y, (head.result(query + 8 * i) + c * 8 + pair) / 2, both);
        }
    }
}
